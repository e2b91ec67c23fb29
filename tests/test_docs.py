"""The README and the manual, run as printed.

A Python block whose first line names a file is saved as that file, one that starts "# From FILE"
must be part of that file, and any other is run. In a shell block, a comment is text that the
command before it must print, `&` starts an agent or a server, and `kill -9 $!` kills that.
"""

import re
import shlex
import shutil
import signal

import pytest

from tests.support.commands import EXAMPLES
from tests.support.programs import ROOT, program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The test's own server and PATH stand for these; test_install.py runs them.
SET_UP = ("make ", ". .venv/bin/activate")


class Reader:
    """Follows one page, beside a server that stands for `make run`."""

    def __init__(self, shell, server):
        self.shell, self.server, self.last_started = shell, server, None
        self.ports = {"127.0.0.1:5201": server.grpc, "127.0.0.1:5200": server.http}

    async def follow(self, page):
        for language, code in BLOCK.findall(page.read_text()):
            for usual, actual in self.ports.items():
                code = code.replace(usual, actual)
            if language == "sh":
                await self.run_lines(code)
            elif quoted := re.match(r"# From (\S+\.py)\n", code):
                assert code[quoted.end() :] in (ROOT / quoted[1]).read_text()
            elif named := re.match(r"# (\S+\.py)\n", code):
                (self.shell.folder / named[1]).write_text(code)
            else:
                printed = await self.shell.output("python", "-c", code)
                assert all(text in printed for text in re.findall(r"print\(.*\)  # (.*)", code))

    async def run_lines(self, code):
        shell, printed = self.shell, ""
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("# "):
                assert line[2:] in printed
            elif line.endswith(" &"):
                await self.start(shlex.split(line[:-2]))
            elif line == "kill -9 $!":
                self.last_started.signal(signal.SIGKILL)
                assert await self.last_started.status() == -signal.SIGKILL
            elif variable := re.fullmatch(r"(\w+)=\$\((.*)\)", line):
                shell.env[variable[1]] = (await shell.output("sh", "-c", variable[2])).strip()
            elif not line.startswith(SET_UP):
                if line.startswith(("grpcurl", "curl")):
                    program(line.split()[0])
                printed = await shell.output("sh", "-c", re.sub("^curl", "curl --fail", line))

    async def start(self, command):
        if command[:2] == ["hailwire", "serve"]:  # The page has its reader stop `make run` first.
            self.server.signal(signal.SIGTERM)
            await self.server.status()
            command += ["--grpc", self.server.grpc, "--http", self.server.http]
        self.last_started = await self.shell.start(*command).says("Ctrl-C stops")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
async def test_a_page_works_as_printed(page, shell):
    built = shutil.ignore_patterns("bin", "gen", "node_modules", "target")
    shutil.copytree(EXAMPLES, shell.folder / "examples", ignore=built)

    await Reader(shell, await shell.serve("examples/agents")).follow(page)


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"`[^`\n]+`", "", page.read_text())  # A pattern can look like a link.
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if heading:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert heading in [each.replace(" ", "-") for each in headings]
