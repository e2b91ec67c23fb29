"""Fresh set-ups, from the last commit."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT, program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
UV = Path(sys.executable).with_name("uv")


async def test_make_run_sets_itself_up_and_its_suggestions_work(shell):
    program("grpcurl")
    await shell.output(program("git"), "clone", ROOT, ".")
    shell.env["PATH"] = shell.env["PATH"].partition(":")[2]
    shell.env |= {"HAILWIRE_GRPC": "127.0.0.1:0", "HAILWIRE_HTTP": "127.0.0.1:0"}

    server = await shell.start("make", "run").says("Ctrl-C stops", seconds=500)

    suggestions = re.search(r"folder:\n(.*)\n\nCtrl-C", server.output, re.DOTALL)[1]
    printed = await shell.output("sh", "-ec", suggestions)
    for text in ("Hello, Ada!", "reception.badge", "Quick, typed calls", '"name":"greeter"'):
        assert text in printed


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_install_serves_outside_the_checkout(shell, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        await shell.output(UV, "build", "--wheel", "--out-dir", "dist", ROOT)
        [package] = (shell.folder / "dist").glob("*.whl")
    await shell.output(UV, "venv", "--python", sys.executable, "env")
    await shell.output(UV, "pip", "install", "--python", "env", package)
    hailwire = shell.folder / "env/bin/hailwire"

    await shell.output(hailwire, "init")
    ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    await shell.start(hailwire, "serve", "agents", *ports).says("Ctrl-C stops")

    assert await shell.output(hailwire, "call", "greeter.greet", "name=Ada") == "Hello, Ada!\n"
    await shell.output(hailwire, "protos", "protos")
    await shell.output("diff", "-r", "protos/hailwire", ROOT / "proto/hailwire")


@pytest.mark.parametrize("platform", ["linux", "macos", "windows"])
async def test_the_newest_python_needs_no_compiler(shell, platform):
    target = ["--python-version", "3.15", "--python-platform", platform]
    await shell.output(
        UV, "pip", "compile", *target, "--only-binary", ":all:", ROOT / "pyproject.toml"
    )
