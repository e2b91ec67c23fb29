"""Finds a sandbox that works, for the agent and for `hailwire doctor`."""

from pathlib import Path

from hailwire.rpc.errors import Aborted
from hailwire.settings import Settings, SetupError, read_table
from hailwire.toolkits.scripts.bubblewrap import Bubblewrap
from hailwire.toolkits.scripts.container import Container
from hailwire.toolkits.scripts.options import ScriptOptions
from hailwire.toolkits.scripts.pod import Pod
from hailwire.toolkits.scripts.sandbox import Sandbox

TRIAL = {"script.py": b"import keyword; print(6 * 7)", ".stdin": b""}
TRIAL_SECONDS = 10
SUBJECT = "sandbox"


async def working_sandbox(options: ScriptOptions, data: Path) -> Sandbox:
    """The first that runs a script. Raises SetupError, with each one's fault."""
    faults = []
    for name in options.candidates:
        try:
            sandbox = _sandbox(name, options, data)
            response, _ = await sandbox.run(TRIAL, TRIAL_SECONDS)
            if response.stdout == "42\n":
                return sandbox
            raise Aborted(f"a trial script failed: {response.stderr[-300:]!r}")
        except SetupError as error:
            faults.append(f"{name}: {error}")
        except (Aborted, OSError) as error:
            way_out = f"start it, and run `{name} pull {options.image}`"
            if name == "kubernetes":
                way_out = f"check the cluster, and access to pods in {options.namespace}"
            elif name == "bubblewrap":
                way_out = 'allow it to make namespaces, or set sandbox = "podman" or "docker"'
            faults.append(f"{name}: {error}; {way_out}")
    raise SetupError("; ".join(faults))


def _sandbox(name: str, options: ScriptOptions, data: Path) -> Sandbox:
    if name == "bubblewrap":
        return Bubblewrap(options, data)
    return Pod(options) if name == "kubernetes" else Container(options, name)


async def check(settings: Settings) -> list[tuple[str, bool, str]]:
    try:
        options = read_table(ScriptOptions, "scripts", settings.scripts)
        return [(SUBJECT, True, (await working_sandbox(options, settings.data)).name)]
    except SetupError as error:
        return [(SUBJECT, False, f"{error}; or leave scripts out of the setting `toolkits`")]
