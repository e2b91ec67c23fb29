"""What each task is to do. A plan follows from its name, so the checker can work it out too.

Effects are named after the plan and not the task, so a task that is started twice repeats them.
"""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "read", "idempotent", "unsafe", "call", "emit", "ask", "sleep", "together", "delegate", "park"
]

AGENT = "faults"
HOSTED_AGENT = "hosted"
TOPIC = "faults.news"
PROBE_TOPIC = "faults.probe"
CHUNK_COUNT = 3
PARKED_SHARE = 0.03
NEVER_ANSWERED = "Nobody answers this."

_IN_BRANCHES: list[Kind] = ["read", "idempotent", "unsafe", "unsafe", "call", "emit", "sleep"]
_IN_CHILDREN: list[Kind] = [*_IN_BRANCHES, "ask", "together"]
_IN_ROOTS: list[Kind] = [*_IN_CHILDREN, "delegate"]


@dataclass(frozen=True)
class Move:
    kind: Kind
    name: str
    branches: tuple[tuple["Move", ...], ...] = ()


def plan(name: str) -> list[Move]:
    """A child's plan is named after the move that delegates to it."""
    if "@" in name:
        return [Move("unsafe", name)]
    dice, is_root = random.Random(name), "." not in name
    kinds = dice.choices(_IN_ROOTS if is_root else _IN_CHILDREN, k=dice.randint(3, 6))
    if is_root and dice.random() < PARKED_SHARE:
        kinds.append("park")
    return [_move(kind, f"{name}.{at}", dice) for at, kind in enumerate(kinds)]


def run_name(metadata: Mapping[str, str]) -> str:
    """The plan of a schedule's run, whose one effect is named after the due time."""
    return f"{metadata['schedule']}@{metadata['due_time']}"


def flattened(moves: list[Move] | tuple[Move, ...]) -> Iterator[Move]:
    for move in moves:
        yield move
        for branch in move.branches:
            yield from flattened(branch)


def lines_of(move: Move) -> list[str]:
    """What the move itself emits."""
    count = {"emit": 1, "read": CHUNK_COUNT}.get(move.kind, 0)
    return [f"{move.name}:{chunk}\n" for chunk in range(count)]


def value_of(move: Move) -> object:
    if move.kind == "together":
        return [[value_of(each) for each in branch] for branch in move.branches]
    if move.kind == "delegate":
        return [value_of(each) for each in plan(move.name)]
    return None if move.kind in ("emit", "sleep") else move.name


def _move(kind: Kind, name: str, dice: random.Random) -> Move:
    branches = (
        tuple(Move(dice.choice(_IN_BRANCHES), f"{name}.{letter}{at}") for at in range(2))
        for letter in ("abc" if kind == "together" else "")
    )
    return Move(kind, name, tuple(branches))
