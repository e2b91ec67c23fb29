"""Types that people return from steps, and a way to compare all that their values carry."""

import collections
import dataclasses
import datetime
import enum
import types
from decimal import Decimal
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import pydantic
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from hailwire.sdk.tasks.results import restore, store
from hailwire.v1.journal_pb2 import ENTRY_KIND_RESULT, JournalEntry

T = TypeVar("T")


class Accepted(BaseModel):
    reference: Any


class Declined(BaseModel):
    reference: Any


class Refunded(Accepted):
    amount: Decimal = Decimal("1.50")


class Account(BaseModel):
    model_config = ConfigDict(extra="allow")
    holder: Any = Field(None, alias="accountHolder")
    hidden: Any = Field(None, exclude=True)
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)] = 0
    label: Annotated[str, pydantic.PlainSerializer(lambda text: f"<{text}>")] = ""
    token: SecretStr | None = None
    _note: Any = PrivateAttr(None)

    @pydantic.computed_field
    def euros(self) -> int:
        return self.cents // 100

    def noted(self, note):
        self._note = note
        return self


class Page(BaseModel, Generic[T]):
    items: list[T]


class Root(pydantic.RootModel[Any]):
    pass


@dataclasses.dataclass
class Invoice:
    content: Any
    total: int
    tax: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.total += 1
        self.tax = self.total // 5
        self.undeclared = self.total


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: Any


@pydantic.dataclasses.dataclass
class Checked:
    text: Annotated[str, pydantic.AfterValidator(lambda text: text + "!")]


class Pair(NamedTuple):
    left: Any
    right: Any = 0


class Colour(enum.Enum):
    RED = (1, 0)
    GREEN = "green"


class Size(enum.StrEnum):
    SMALL = "s"


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Text(str):
    def __str__(self):
        return "something else"


class Rows(list):
    pass


class Table(collections.OrderedDict):
    pass


def unhinted():
    pass


def stored(value, function=unhinted):
    """The entry, as it comes back from the server."""
    entry = JournalEntry(kind=ENTRY_KIND_RESULT)
    store(value, function, entry.payload)
    return JournalEntry.FromString(entry.SerializeToString())


def assert_restored(value, function=unhinted):
    before = state_of(value)
    assert state_of(restore(stored(value, function), function)) == before
    assert state_of(value) == before


def state_of(value):
    """All that copy and pickle would keep. It shares no code with what it checks."""
    cls = type(value)
    if value is None or cls in (bool, int, str, bytes) or isinstance(value, type | enum.Enum):
        return cls, value
    if cls in (float, complex):
        return cls, repr(value)
    if cls in (list, tuple):
        return cls, [state_of(each) for each in value]
    if cls is dict:
        return cls, [state_of(each) for each in value.items()]
    if cls in (set, frozenset):
        return cls, sorted(ascii(state_of(each)) for each in value)
    if isinstance(value, Message):
        return cls, value.SerializeToString(deterministic=True)
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return value.__qualname__
    if isinstance(value, datetime.tzinfo):
        return cls, repr(value)
    parts = value.__reduce_ex__(4)
    return cls, [state_of(list(each) if hasattr(each, "__next__") else each) for each in parts]
