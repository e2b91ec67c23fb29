"""Builds the examples in other languages, once in a run however many workers ask."""

import os
import subprocess
from uuid import uuid4

from filelock import FileLock

from tests.support.programs import ROOT, program

EXAMPLES = ROOT / "examples"
RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid4().hex
BUILD_SECONDS = 900  # For pytest.mark.timeout: a first build fetches and compiles its libraries.


def build_once(language, *command):
    """Runs the command in that language's folder, unless this run already has."""
    notes = ROOT / ".pytest_cache" / "builds"
    notes.mkdir(parents=True, exist_ok=True)
    done, line = notes / language, f"{RUN} {command}\n"
    with FileLock(notes / f"{language}.lock"):
        earlier = done.read_text() if done.exists() else ""
        if line in earlier:
            return
        result = subprocess.run(command, cwd=EXAMPLES / language, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        done.write_text(earlier + line if RUN in earlier else line)


def generate(language):
    build_once(language, program("make"), "-C", str(ROOT), f"clients-{language}")


def go_program(name):
    """Builds examples/go/NAME and gives the program's path."""
    go = program("go")
    generate("go")
    path = EXAMPLES / "go" / "bin" / name
    build_once("go", go, "build", "-o", str(path), f"./{name}")
    return path


def typescript_command(name):
    """Runs examples/typescript/NAME.ts, from any folder, once its types have been checked."""
    node, folder = program("node"), EXAMPLES / "typescript"
    program("npm")
    generate("typescript")
    build_once("typescript", node, "node_modules/typescript/bin/tsc")
    loader = folder / "node_modules/tsx/dist/loader.mjs"
    return [node, "--import", loader.as_uri(), folder / f"{name}.ts"]


def java_command():
    maven = [program("mvn"), "--batch-mode", "--quiet"]
    program("javac")
    generate("java")
    return [*maven, "--file", EXAMPLES / "java/pom.xml", "exec:java"]


def rust_command():
    cargo = program("cargo")
    generate("rust")
    return [cargo, "run", "--quiet", "--manifest-path", EXAMPLES / "rust/Cargo.toml"]


def start(shell, hailwire, key, *command):
    """Starts a program as a user would, with the server's address and a key in its environment."""
    shell.env |= {"HAILWIRE_URL": hailwire.grpc_url, "HAILWIRE_KEY": key}
    return shell.start(*command)
