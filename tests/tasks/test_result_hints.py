"""What hints and later deploys mean for a step's stored value."""

import functools
import json
import subprocess
import sys
import textwrap
import types
import typing
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

import pytest

from hailwire.sdk.tasks.results import Unrestorable, check_restorable, restore, result_schema
from hailwire.v1.journal_pb2 import ENTRY_KIND_OUTCOME, ENTRY_KIND_RESULT, JournalEntry, Payload
from tests.support.step_values import Accepted, Declined, Frozen, assert_restored, stored

HEADER = """
from __future__ import annotations
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict
from pydantic import BaseModel
"""
KINDS = ["class Order(BaseModel)", "@dataclass\nclass Order", "class Order(NamedTuple)"]


@pytest.fixture
def deploy(monkeypatch):
    """Replaces the code that is running, and returns its `step`."""

    def deploy(*lines, name="shop"):
        monkeypatch.delitem(sys.modules, "shop", raising=False)
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(HEADER + "\n".join(lines), vars(module))
        return module.step

    return deploy


def returning(hint):
    def step():
        pass

    step.__annotations__["return"] = hint
    return step


def run(step):
    return stored(step(), step)


STEP = "def step() -> list[Order]: return [Order(n=1, note='x')]"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ("n: int; note: str; city: str", "Order has a new required field, city"),
        ("n: int", "Order has lost the field note"),
        ("n: str; note: str", r"stored int no longer fits the type of Order\.n"),
    ],
)
def test_a_value_that_no_longer_fits_is_refused_until_the_roll_back(deploy, kind, fields, says):
    entry = run(deploy(f"{kind}: n: int; note: str", STEP))

    with pytest.raises(Unrestorable, match=says):
        restore(entry, deploy(f"{kind}: {fields}", STEP))
    step = deploy(f"{kind}: n: int; note: str", STEP)
    assert restore(entry, step) == step()


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_field_takes_its_default(deploy, kind):
    entry = run(deploy(f"{kind}: n: int; note: str", STEP))

    step = deploy(f"{kind}: note: str | None; n: float; city: str = 'Oslo'", STEP)

    assert restore(entry, step) == step()
    assert restore(entry, step)[0].city == "Oslo"


def test_a_typed_dict_is_checked_like_a_class(deploy):
    kind = "class Order(TypedDict): n: int; note: str"
    entry = run(deploy(kind, STEP))

    assert restore(entry, deploy(f"{kind}; city: NotRequired[str]", STEP)) == [
        {"n": 1, "note": "x"}
    ]
    with pytest.raises(Unrestorable, match=r"new return hint, list\[shop.Order\]"):
        restore(entry, deploy(f"{kind}; city: str", STEP))


def test_a_dict_is_refused_once_the_hint_is_a_class():
    entry = stored({"reference": 1}, returning(dict))

    with pytest.raises(Unrestorable, match="dict does not fit the step's new return hint"):
        restore(entry, returning(Accepted))


def test_a_removed_member_of_an_enum_is_refused(deploy):
    step = "def step(): return State.PAID"
    entry = run(deploy("class State(enum.Enum): PAID = 1", step))

    with pytest.raises(Unrestorable, match="State has lost PAID"):
        restore(entry, deploy("class State(enum.Enum): LOST = 1", step))


def union_of(first, second, returned):
    classes = [f"class {name}(BaseModel): n: int" for name in (first, second)]
    return *classes, f"def step() -> {first} | {second}: return {returned}(n=1)"


def test_a_moved_or_renamed_class_is_found_where_the_hint_is_clear(deploy):
    entry = run(deploy(*union_of("Yes", "No", "No")))

    moved = deploy(*union_of("Yes", "No", "No"), name="store")
    assert restore(entry, moved) == moved()
    renamed = deploy(*union_of("Refused", "Yes", "Refused"))
    assert restore(entry, renamed) == renamed()
    with pytest.raises(Unrestorable, match="No of shop cannot be found"):
        restore(entry, deploy(*union_of("Refused", "Granted", "Refused")))


def test_a_deleted_subclass_does_not_become_its_base(deploy):
    base, step = "class Order(BaseModel): n: int", "def step() -> Order: return Gift(n=1)"
    entry = run(deploy(base, "class Gift(Order): pass", step))

    with pytest.raises(Unrestorable, match="Gift of shop cannot be found"):
        restore(entry, deploy(base, step))


def test_making_an_ordinary_class_a_dataclass_recovers_its_value(deploy):
    step = "def step(): return Order(1)"
    old = deploy("class Order:\n  def __init__(self, n): self.n = n", step)
    with pytest.raises(Unrestorable, match="make the class a dataclass"):
        restore(entry := run(old), old)

    fixed = deploy("@dataclass\nclass Order: n: int", step)

    assert restore(entry, fixed) == fixed()


def test_restoring_imports_nothing(deploy, tmp_path, monkeypatch):
    entry = run(deploy("class Order(BaseModel): n: int", "def step(): return Order(n=1)"))
    (tmp_path / "shop.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(Unrestorable, match="cannot be found"):
        restore(entry, deploy("def step(): pass", name="store"))


@pytest.mark.slow
def test_a_class_of_the_main_script_is_found_when_that_is_imported(tmp_path):
    script = """
        import dataclasses, pathlib, sys
        from hailwire.sdk.tasks.results import restore, store
        from hailwire.v1.journal_pb2 import JournalEntry

        @dataclasses.dataclass
        class Order:
            n: int

        entry, file = JournalEntry(), pathlib.Path("entry")
        if file.exists():
            print(restore(JournalEntry.FromString(file.read_bytes()), print) == Order(1))
            file.unlink()
        else:
            store(Order(1), print, entry.payload)
            file.write_bytes(entry.SerializeToString())
    """
    (tmp_path / "shop.py").write_text(textwrap.dedent(script))
    ways = [["shop.py"], ["-c", "import shop"]]

    said = [subprocess.check_output([sys.executable, *w], cwd=tmp_path) for w in ways + ways[::-1]]

    assert b"".join(said).split() == [b"True", b"True"]


def test_a_local_class_is_the_one_of_this_run(deploy):
    make = deploy(
        "def step():",
        "  @dataclass\n  class Line: n: int",
        "  @dataclass\n  class Order: line: Line",
        "  def inner() -> Order: return Order(Line(1))",
        "  return inner",
    )
    first, second = make(), make()

    assert restore(run(first), second) == second() != first()


def test_a_hint_under_type_checking_is_no_obstacle():
    step = returning("list[orders.Missing[int]] | Declined")

    check_restorable(step)
    assert_restored([Declined(reference=1)], step)
    assert result_schema(step) == ""
    with pytest.raises(Unrestorable, match=r"orders\.Missing.*TYPE_CHECKING"):
        restore(given("[{}]"), step)


def charge(client: "Missing", amount: int = 0) -> "Frozen":  # noqa: F821
    pass


class Till:
    def charge(self, client: "Missing") -> "Frozen":  # noqa: F821
        pass

    __call__ = charge


def decorated(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


def given(text):
    return JournalEntry(kind=ENTRY_KIND_OUTCOME, payload=Payload(json=text))


@pytest.mark.parametrize(
    "function",
    [
        charge,
        functools.partial(charge, amount=1),
        decorated(functools.partial(decorated(charge))),
        functools.cache(charge),
        Till().charge,
        Till(),
        Frozen,
        returning(Awaitable[Frozen]),
        returning(Annotated[Frozen, []]),
    ],
)
def test_the_hint_of_any_callable_is_found(function):
    assert restore(given('{"content": 1}'), function) == Frozen(1)
    assert json.loads(result_schema(function))["$defs"]["Frozen"]["required"] == ["content"]


@pytest.mark.parametrize(("hint", "text"), [(str, ""), (int, '"many"'), (Accepted, "{}")])
def test_a_persons_result_must_fit_the_hint(hint, text):
    with pytest.raises(Unrestorable, match="the given result is not a"):
        restore(given(text), returning(hint))


@pytest.mark.parametrize("hint", [Any, "Any", None, str | None])
def test_a_person_may_give_nothing_where_the_hint_allows_it(hint):
    assert restore(given(""), returning(hint)) is None


def released(text):
    return JournalEntry(kind=ENTRY_KIND_RESULT, payload=Payload(json=text))


@pytest.mark.parametrize(
    ("function", "text", "value"),
    [
        (returning(Accepted | Declined), '{"reference":1}', Accepted(reference=1)),
        (returning(tuple[date, bytes]), '["2026-01-01","_w=="]', (date(2026, 1, 1), b"\xff")),
        (returning(Annotated[Frozen, []]), '{"content":1}', Frozen(1)),
        (returning(float), '"Infinity"', "Infinity"),
        (returning(list[int]), '["a"]', ["a"]),
        (returning(Accepted), "null", None),
        (functools.partial(returning(Frozen)), '{"content":1}', {"content": 1}),
        (charge, '{"content":1}', {"content": 1}),
    ],
)
def test_an_entry_of_the_release_gives_what_it_gave_then(function, text, value):
    assert restore(released(text), function) == value


def test_an_entry_of_the_release_that_no_longer_fits_is_refused():
    with pytest.raises(Unrestorable, match=r"no longer fits Accepted \(reference: Field required"):
        restore(released('{"id":1}'), returning(Accepted))


class Client:
    pass


class Shape:
    pass


@dataclass
class Circle(Shape):
    pass


@dataclass
class Session:
    client: Client


def rows():
    yield 1


@pytest.mark.parametrize(
    "hint", [Client, Session, tuple[int, Client], Iterator[int], typing.TextIO, Callable[[], int]]
)
def test_a_hint_that_no_value_could_meet_is_refused_before_the_effect(hint):
    with pytest.raises(TypeError, match=r"step returns .* cannot be restored"):
        check_restorable(returning(hint))


def test_a_generator_function_is_refused_before_the_effect():
    with pytest.raises(TypeError, match=r"rows returns .*generator"):
        check_restorable(functools.partial(rows))


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Shape, Circle()),
        (Client | None, None),
        (list[Client], []),
        (Sequence[int], (1,)),
        (object, 1),
        (typing.SupportsInt, 1),
        (typing.Literal["a"], "a"),
        (typing.TypeVar("T"), 1),
    ],
)
def test_a_hint_that_some_value_could_meet_is_allowed(hint, value):
    check_restorable(step := returning(hint))
    assert_restored(value, step)
