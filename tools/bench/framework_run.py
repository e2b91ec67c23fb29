"""Hailwire's side of the comparison of durable pydantic-ai runs."""

from pathlib import Path

from tools.bench.load import Sample
from tools.bench.processes import ROOT, scratch_folder
from tools.bench.product import serving


def measure(in_flight: int, seconds: float, database: str = "") -> Sample:
    """From the SDK in another process to an agent inside the server, until the result is back."""
    with scratch_folder() as folder:
        agent_file = agent_file_for("framework_run_agent", folder)
        with serving(folder, agent_file, database=database) as server:
            sample: Sample = server.drive("tasks:load", in_flight, seconds)
    return sample


def agent_file_for(module: str, folder: Path) -> Path:
    """Run as a file, a module named after its framework would hide that framework."""
    file = folder / "bench_agent.py"
    file.write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\nfrom {__package__}.{module} import agent\n"
    )
    return file
