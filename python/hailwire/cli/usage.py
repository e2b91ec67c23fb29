from typing import Annotated

import typer

from hailwire import Mesh
from hailwire.cli.connection import connected
from hailwire.cli.output import AsJson, print_json, print_table
from hailwire.v1.model_pb2 import DailyUsage, GetUsageRequest


@connected
async def usage(
    mesh: Mesh,
    days: Annotated[
        int, typer.Option(metavar="N", min=1, max=366, help="How many days, in UTC. 1 is today.")
    ] = 7,
    as_json: AsJson = False,
) -> None:
    """Show the model tokens that this space has used."""
    response = await mesh.send("ModelService/GetUsage", GetUsageRequest(day_count=days))
    if as_json:
        print_json(response)
        return
    headings = ("DAY", "MODEL", "INPUT", "CACHED", "OUTPUT")
    print_table(headings, map(_row, response.days), "No tokens were used.")
    print(f"This space may use {response.daily_token_limit:,} tokens a day.")


def _row(day: DailyUsage) -> tuple[str, ...]:
    counts = day.usage.input_tokens, day.usage.cached_tokens, day.usage.output_tokens
    return day.day, day.model_id, *(f"{count:,}" for count in counts)
