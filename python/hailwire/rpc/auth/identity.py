"""Who is calling, what they may do and where."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol

from hailwire.rpc.errors import InvalidArgument, PermissionDenied
from hailwire.v1.key_pb2 import Key
from hailwire.v1.task_pb2 import Task

DEFAULT_SPACE = "default"
AGENT_KEY_PREFIX = "agent/"
SPACE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+:/=|-]{0,199}")


class Patterns:
    """A set of names. A final `*` in a pattern stands for any ending.

    With no other wildcard, a pattern lies inside a set exactly when it matches as if it were a
    name, so `in` also tells whether a key may hand a grant on.
    """

    __slots__ = ("_exact", "_prefixes", "bounds", "key_name", "listed")

    def __init__(
        self, listed: Iterable[str], bounds: tuple["Patterns", ...] = (), key_name: str = ""
    ) -> None:
        self.key_name = key_name
        """The key whose grants these are, if they are a key's."""
        self.listed = tuple(listed)
        self._exact = frozenset(self.listed)
        self._prefixes = tuple(each[:-1] for each in self.listed if each.endswith("*"))
        self.bounds = bounds

    def __contains__(self, name: str) -> bool:
        if name not in self._exact and not name.startswith(self._prefixes):
            return False
        for bound in self.bounds:  # noqa: SIM110 (a generator doubles the cost of every call's check)
            if name not in bound:
                return False
        return True

    def replace_with(self, listed: Iterable[str]) -> None:
        """Changes this set in place, which also affects every set that it bounds."""
        new = Patterns(listed)
        self.listed, self._exact, self._prefixes = new.listed, new._exact, new._prefixes

    def intersection(self, other: "Patterns") -> list[str]:
        """A flat list of patterns for the names that are in both sets."""
        return list(
            dict.fromkeys(p for p in self.listed + other.listed if p in self and p in other)
        )

    def within(self, bound: "Patterns") -> "Patterns":
        """The names that are in both sets, as a view that follows later changes to `bound`."""
        both = object.__new__(Patterns)
        both.listed, both._exact, both._prefixes = self.listed, self._exact, self._prefixes
        both.bounds, both.key_name = (*self.bounds, bound), self.key_name
        return both

    def parts(self) -> Iterator["Patterns"]:
        """This set's own patterns, and then each set that bounds it, at any depth."""
        yield Patterns(self.listed, key_name=self.key_name)
        for bound in self.bounds:
            yield from bound.parts()

    def may_match_prefix(self, prefix: str) -> bool:
        """Whether some name that starts with `prefix` could be in the set."""
        own = prefix.startswith(self._prefixes) or any(p.startswith(prefix) for p in self.listed)
        return own and all(bound.may_match_prefix(prefix) for bound in self.bounds)

    def covers(self, patterns: Iterable[str]) -> bool:
        return all(each in self for each in patterns)

    def overlaps(self, other: "Patterns") -> bool:
        return any(each in self for each in other.listed) or any(p in other for p in self.listed)


def grants_of(key: Key) -> Patterns:
    return Patterns(key.grants, key_name=key.name)


def bounds_of(grants: Patterns) -> list[Key]:
    """Each distinct set that bounds `grants`, in the form that `grants_of` reads."""
    lists = {part.listed: part.key_name for bound in grants.bounds for part in bound.parts()}
    return [Key(name=name, grants=listed) for listed, name in lists.items()]


class TaskContext(Protocol):
    """The task that a call is made for."""

    @property
    def info(self) -> Task: ...

    @property
    def is_untrusted(self) -> bool: ...

    async def trusted_text(self) -> str:
        """The text of the message that started the task. Empty if it was untrusted."""

    def cite(self, source_ids: Iterable[str]) -> None:
        """Records that the task's journal may come to hold copies of these items."""

    async def save_citations(self) -> None:
        """Returns once the citations are on disk, where another server can find them."""

    def charge(self, token_count: int, input_token_count: int) -> None:
        """Counts model tokens against the task's allowance, which may end the task."""

    def taint(self) -> None:
        """Marks the task as having read untrusted content."""

    def may_reach(self, lineage: Iterable[str]) -> bool:
        """Whether the task may access another, given that one's id and its ancestors' ids."""


@dataclass(frozen=True, slots=True)
class Identity:
    key_id: str
    name: str
    grants: Patterns
    spaces: Patterns
    usual_space: str = DEFAULT_SPACE
    public_key: bytes = b""
    task: "TaskContext | None" = None
    principal: str = ""
    """The key's id, but the same for all the keys that one key makes to run one agent."""
    acting_agent: str = ""
    """The name of the key of the agent that makes the call for this key, if one does."""
    owner: str = ""
    """For an agent's key, the name of the key that started the agent. Otherwise its own name."""
    maker_ids: frozenset[str] = frozenset()
    """The key's ancestors, except the owner's key. Each could have made or rotated this key."""
    expire_micros: int = 0
    """When the secret or token that the caller showed expires. 0 means never."""
    is_marked: bool = False
    """The tool call that this identity acts in said that it is untrusted."""

    @property
    def is_untrusted(self) -> bool:
        """Whether the caller may be following an outsider's text."""
        return self.is_marked or bool(self.task and self.task.is_untrusted)

    @property
    def is_agent(self) -> bool:
        """Whether the key is an agent's own. No other key's name can have this prefix."""
        return self.name.startswith(AGENT_KEY_PREFIX)

    @property
    def has_expired(self) -> bool:
        return 0 < self.expire_micros <= time.time() * 1e6

    @classmethod
    def of(cls, key: Key, ancestors: Sequence[Key] = ()) -> "Identity":
        bounds = tuple(grants_of(each) for each in ancestors if "*" not in each.grants)
        grants, spaces = Patterns(key.grants, bounds, key.name), Patterns(key.spaces)
        is_agent = key.name.startswith(AGENT_KEY_PREFIX)
        principal = f"{key.name}/{key.parent_id}" if is_agent else key.id
        names = (each.name for each in (key, *ancestors))
        owner = next((name for name in names if not name.startswith(AGENT_KEY_PREFIX)), "")
        fields = key.id, key.name, grants, spaces, _usual_space(key.spaces), key.public_key
        maker_ids = frozenset(each.id for each in ancestors if each.parent_id)
        return cls(*fields, principal=principal, owner=owner, maker_ids=maker_ids)

    def comes_from(self, key_ids: set[str]) -> bool:
        """Whether this key is one of `key_ids`, or descends from one of them."""
        return self.key_id in key_ids or not self.maker_ids.isdisjoint(key_ids)

    def require(self, grant: str) -> None:
        if grant in self.grants:
            return
        own, *bounds = self.grants.parts()
        lacks = f"lacks the grant {grant!r}"
        if grant not in own:
            raise PermissionDenied(f"key {self.name!r} {lacks}")
        if name := next(each for each in bounds if grant not in each).key_name:
            raise PermissionDenied(
                f"key {name!r} {lacks}; an agent may do only what its own key, the key that "
                "started it and its caller's key all may"
            )
        raise PermissionDenied(
            f"key {self.name!r} {lacks} here, because a task's allowance or the setting "
            "public_grants leaves it out"
        )

    def choose_space(self, asked: str) -> str:
        if asked and asked != self.usual_space and not SPACE_NAME.fullmatch(asked):
            raise InvalidArgument(
                f"{asked[:200]!r} is not a space name: use up to 200 letters, digits and _.@+:/=|-"
            )
        space = asked or self.usual_space
        if space not in self.spaces:
            raise PermissionDenied.with_advice(
                f"key {self.name!r} may not use the space {space!r}",
                f"choose one of {', '.join(self.spaces.listed)} with --space "
                "or the hailwire-space header",
            )
        return space

    def within(self, bounds: Iterable[Patterns]) -> "Identity":
        return replace(self, grants=reduce(Patterns.within, bounds, self.grants))

    def limited_to(self, grants: Patterns, spaces: Patterns) -> "Identity":
        """This identity, narrowed to these grants and spaces. It lists only the spaces left."""
        left = self.spaces.intersection(spaces)
        return replace(
            self,
            grants=self.grants.within(grants),
            spaces=Patterns(left, (*self.spaces.bounds, spaces)),
            usual_space=_usual_space(left),
        )

    def delegated_to(self, agent: "Identity", space: str) -> "Identity":
        """The identity of an agent acting for this caller: the grants of both, in one space."""
        grants = self.grants.within(agent.grants)
        spaces = Patterns([space], (agent.spaces, *self.spaces.bounds))
        fields = self.key_id, self.name, grants, spaces, space, self.public_key, self.task
        return Identity(*fields, self.principal, agent.name, is_marked=self.is_marked)

    def inside(self, task: TaskContext) -> "Identity":
        fields = self.key_id, self.name, self.grants, self.spaces, self.usual_space, self.public_key
        return Identity(*fields, task, self.principal, self.acting_agent)


def _usual_space(spaces: Iterable[str]) -> str:
    return next((each for each in spaces if not each.endswith("*")), DEFAULT_SPACE)


NOBODY = Identity("", "", Patterns(()), Patterns(()))
