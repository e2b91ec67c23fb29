import re

import typer

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_seconds(text: str, option: str) -> float:
    """The unit is required: a bare 30 that was meant as days must not pass for seconds."""
    if not (found := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smhd])", text)):
        raise typer.BadParameter(f"{option} takes a time such as 45s, 90m, 12h or 30d")
    return float(found[1]) * UNIT_SECONDS[found[2]]
