"""The contributing page's example, followed in a copy of the repository."""

import re
import shutil
import sys

import pytest

from tests.support.programs import ROOT

PAGE = ROOT / "docs/concepts/contributing.md"
FILE = re.compile(r"^```(?:proto|py)\n(?://|#) (\S+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The page's step 4, which is prose: each line goes after the text that is its key.
REGISTRATION = {
    "import ModelService\n": "from hailwire.services.notes import NoteService\n",
    "    models = ModelService(settings, store, providers)\n": "    notes = NoteService(store)\n",
    "other_erasers: list[Callable[[str], Awaitable[None]]] = [": "notes.erase_space,",
    "for service in (": "notes,",
}


@pytest.mark.timeout(600)
async def test_the_example_service_passes_its_own_test(shell):
    copy = shell.folder
    for folder in ("proto", "python", "tools", "tests/support", "docs/reference"):
        shutil.copytree(ROOT / folder, copy / folder)
    for file in ("buf.yaml", "pyproject.toml", "tests/conftest.py"):
        shutil.copy(ROOT / file, copy / file)
    last = max(copy.glob("python/hailwire/store/migrations/versions/0*.py")).name[:4]
    page = PAGE.read_text().replace("MMMM", last).replace("NNNN", f"{int(last) + 1:04}")
    for path, code in FILE.findall(page):
        (copy / path).write_text(code)
    services = copy / "python/hailwire/server/services.py"
    for place, line in REGISTRATION.items():
        before, after = services.read_text().split(place)
        services.write_text(before + place + line + after)
    shell.env["PYTHONPATH"] = str(copy / "python")

    await shell.output(sys.executable, "-m", "tools.generate")
    await shell.output(sys.executable, "-m", "pytest", "tests/test_notes.py", "-m", "not slow")
