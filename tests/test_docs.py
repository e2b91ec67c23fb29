"""The README and the manual, run as printed.

A Python block whose first line names a file is saved as that file; any other is run. In a shell
block, a comment is text that the command before it must print, and `&` starts an agent.
"""

import re
import shlex

import pytest

from tests.support.commands import EXAMPLES
from tests.support.programs import ROOT, program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The test's own server and PATH stand for these; test_install.py runs them.
SET_UP = ("make ", ". .venv/bin/activate")


async def follow(page, shell, ports):
    for language, code in BLOCK.findall(page.read_text()):
        for usual, actual in ports.items():
            code = code.replace(usual, actual)
        if language == "sh":
            await run_lines(code, shell)
        elif named := re.match(r"# (\S+\.py)\n", code):
            (shell.folder / named[1]).write_text(code)
        else:
            printed = await shell.output("python", "-c", code)
            assert all(text in printed for text in re.findall(r"print\(.*\)  # (.*)", code))


async def run_lines(code, shell):
    printed = ""
    for line in code.replace("\\\n", "").splitlines():
        if line.startswith("# "):
            assert line[2:] in printed
        elif line.endswith(" &"):
            await shell.start(*shlex.split(line[:-2])).says("Ctrl-C stops")
        elif variable := re.fullmatch(r"(\w+)=\$\((.*)\)", line):
            shell.env[variable[1]] = (await shell.output("sh", "-c", variable[2])).strip()
        elif not line.startswith(SET_UP):
            if line.startswith(("grpcurl", "curl")):
                program(line.split()[0])
            printed = await shell.output("sh", "-c", re.sub("^curl", "curl --fail", line))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
async def test_a_page_works_as_printed(page, shell):
    server = await shell.serve(EXAMPLES / "agents")

    await follow(page, shell, {"127.0.0.1:5201": server.grpc, "127.0.0.1:5200": server.http})


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if heading:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert heading in [each.replace(" ", "-") for each in headings]
