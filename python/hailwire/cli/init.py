from pathlib import Path
from typing import Annotated

import typer

from hailwire.cli.welcome import own_command
from hailwire.process import write_private
from hailwire.settings import DOTENV_FILE, SETTINGS_FILE, SetupError

IGNORED = (".hailwire/", DOTENV_FILE, "well-known-agents.json")
STARTERS = {
    SETTINGS_FILE: """\
# Options, HAILWIRE_* variables and .env all win over this file. These are the defaults.
data = ".hailwire"
grpc = "127.0.0.1:5201"
http = "127.0.0.1:5200"
log_level = "INFO"

# To listen beyond this machine, change the hosts above and turn on TLS.
# tls_cert = "server.pem"
# tls_key = "server-key.pem"
# allowed_hosts = ["agents.example.com"]
""",
    DOTENV_FILE: """\
# Secrets belong here, outside version control.

# The assistant needs a model. Uncomment one set of three lines. For OpenAI:
# LLM_ENDPOINT=https://api.openai.com/v1
# LLM_API_KEY=your-key
# LLM_MODEL_ID=gpt-4.1
# For Ollama, which needs no key:
# LLM_ENDPOINT=http://localhost:11434/v1
# LLM_API_KEY=
# LLM_MODEL_ID=qwen3

# A server in this folder needs none of these.
# HAILWIRE_URL=grpcs://agents.example.com:5201
# HAILWIRE_KEY=
# HAILWIRE_DATABASE=postgresql://user:password@localhost/hailwire
""",
    "agents/greeter.py": '''\
from hailwire import Agent, Effect

agent = Agent("greeter", description="Greets people.", capabilities=["greeting"])


@agent.tool(effect=Effect.READ_ONLY)
async def greet(name: str, greeting: str = "Hello") -> str:
    """Greet someone by name."""
    return f"{greeting}, {name}!"
''',
}


def init(
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Only copy the assistant's profile to ./profile, to edit."),
    ] = False,
) -> None:
    """Start a project in this folder.

    Writes hailwire.toml, .env and agents/greeter.py, and has git ignore the secrets. A file that
    exists is left as it is.
    """
    try:
        for name, text in (_profile_files() if profile else STARTERS).items():
            print(_write_if_absent(Path(name), text), name)
        if not profile:
            print(_ignore_secrets(Path(".gitignore")), ".gitignore")
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from error
    print("\nEdit them at any time: the next turn follows them." if profile else _next_steps())


def _next_steps() -> str:
    return f"""
Next: {own_command()} serve agents
For the assistant, first set the three LLM_ lines in {DOTENV_FILE}. Then, in another terminal:
  {own_command()} chat"""


def _profile_files() -> dict[str, str]:
    from importlib import resources

    defaults = sorted((resources.files("hailwire.assistant") / "defaults").iterdir(), key=str)
    chosen = [each for each in defaults if not each.name.startswith("dream-")]
    return {f"profile/{each.name}": each.read_text(encoding="utf-8") for each in chosen}


def _write_if_absent(path: Path, text: str) -> str:
    if path.exists() or path.is_symlink():
        return "Kept"
    path.parent.mkdir(exist_ok=True)
    if path.name == DOTENV_FILE:
        write_private(path, text)
    else:
        path.write_text(text, encoding="utf-8")
    return "Wrote"


def _ignore_secrets(gitignore: Path) -> str:
    present = gitignore.read_bytes() if gitignore.exists() else b""
    missing = [entry for entry in IGNORED if entry.encode() not in present.split()]
    if not missing:
        return "Kept"
    with gitignore.open("a", encoding="utf-8") as file:
        if present and not present.endswith(b"\n"):
            file.write("\n")
        file.writelines(f"{entry}\n" for entry in missing)
    return "Added to" if present else "Wrote"
