import sys

import typer


def text_or_stdin(argument: str) -> str:
    """The argument itself, or all of standard input if it is `-`."""
    if argument != "-":
        return argument
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise typer.BadParameter("standard input is not valid UTF-8") from None
