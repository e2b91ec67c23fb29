"""Asks before a command erases data for good."""

import sys
from typing import Annotated

import typer

from hailwire.cli.common.stdin import confirm
from hailwire.settings import SetupError

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


async def confirm_erasure(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise SetupError("nothing was erased: with no terminal to ask on, give --yes")
    if not await confirm(question):
        print("Nothing was erased.", file=sys.stderr)
        raise typer.Exit(1)
