"""Maps a token's claims to grants and spaces."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from hailwire.rpc.auth.space_grants import GrantsBySpace
from hailwire.services.keys.patterns import is_space_pattern
from hailwire.v1.key_pb2 import SpaceGrants

Claims = dict[str, set[str]]
"""The values of each claim that a rule reads."""

PERSONAL = ("{sub}", "{email}")
MAX_SEGMENT = 100
_PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")


def _as_list(value: Any) -> Any:
    return [_text(each) or each for each in (value if isinstance(value, list) else [value])]


Texts = Annotated[
    list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list), Field(min_length=1)
]
"""One value, or a list of them."""


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid")

    when: dict[str, Texts] = {}
    """Each of these claims must have one of its values."""
    everyone: bool = False
    grants: list[str] = []
    spaces: list[str] = []

    @field_validator("when", mode="before")
    @classmethod
    def _join_paths(cls, table: Any) -> Any:
        """TOML reads an unquoted `realm_access.roles` as a table in a table."""
        return dict(_flattened(table)) if isinstance(table, dict) else table

    @field_validator("spaces")
    @classmethod
    def _check_spaces(cls, spaces: list[str]) -> list[str]:
        for space in spaces:
            first, *rest = space.split("/")
            filled = ["x" if _PLACEHOLDER.fullmatch(each) else each for each in rest]
            if not is_space_pattern("/".join([first, *filled])):
                raise ValueError(
                    f"{space!r} must be a space's name, with * only at the end; a claim must be "
                    "a whole part after a slash, as in user/{sub} or user/{sub}/*"
                )
        return spaces

    @model_validator(mode="after")
    def _check_condition(self) -> Self:
        if bool(self.when) == self.everyone:
            raise ValueError("needs either `when` or `everyone = true`")
        if "email_domain" in self.when:
            self.when["email_domain"] = [each.lower() for each in self.when["email_domain"]]
        return self

    @property
    def placeholders(self) -> list[str]:
        return [name for space in self.spaces for name in _PLACEHOLDER.findall(space)]

    def matches(self, claims: Claims) -> bool:
        return all(claims.get(name, set()) & {*values} for name, values in self.when.items())


def check_apart(rules: Sequence[Rule]) -> None:
    """No value of a claim may spell the name of somebody else's own space."""
    spaces = sorted({space for rule in rules for space in rule.spaces})
    for one, other in itertools.permutations(spaces, 2):
        for mine, theirs in zip(one.split("/"), other.split("/"), strict=False):
            if mine == theirs:
                continue
            if mine in PERSONAL and not theirs.endswith("*"):
                raise ValueError(
                    f"{one!r} and {other!r} could be one space; start them differently"
                )
            if not (_PLACEHOLDER.fullmatch(mine) or _PLACEHOLDER.fullmatch(theirs)):
                break


def read_claims(rules: Sequence[Rule], payload: Mapping[str, Any], subject: str) -> Claims:
    email = verified_email(payload)
    # These come from checked values only, whatever the token has under their names.
    checked = {"sub": subject, "email": email, "email_domain": email.rpartition("@")[2].lower()}
    names = {name for rule in rules for name in (*rule.when, *rule.placeholders)}
    return {name: _values(checked if name in checked else payload, name) for name in names}


def verified_email(payload: Mapping[str, Any]) -> str:
    # Some providers send the flag as text, and Entra has a claim of its own for it.
    flag = payload.get("email_verified", payload.get("xms_edov"))
    email = _text(payload.get("email"))
    return email if _text(flag) in ("true", "1") and "@" in email else ""


def access_for(rules: Sequence[Rule], claims: Claims) -> tuple[list[str], list[str]]:
    """The grants and the spaces of all the rules that match, in the rules' order."""
    matching = [rule for rule in rules if rule.matches(claims)]
    grants = (grant for rule in matching for grant in rule.grants)
    spaces = (s for rule in matching for template in rule.spaces for s in _fill(template, claims))
    return list(dict.fromkeys(grants)), list(dict.fromkeys(spaces))


def space_grants_for(rules: Sequence[Rule], claims: Claims) -> list[SpaceGrants]:
    """Each rule's grants with its own spaces. Empty if every grant holds in every space."""
    given = [
        SpaceGrants(
            grants=rule.grants, spaces=access_for([rule], claims)[1] if rule.spaces else ["*"]
        )
        for rule in rules
        if rule.matches(claims)
    ]
    grants, spaces = access_for(rules, claims)
    by_space = GrantsBySpace(given)
    return [] if all(by_space.get(each).covers(grants) for each in spaces) else given


def deciding(rules: Sequence[Rule], claims: Claims) -> Claims:
    """Only the values that give something, since a person can be in hundreds of groups."""
    kept: Claims = {}
    for rule in (each for each in rules if each.matches(claims)):
        for name, values in rule.when.items():
            kept.setdefault(name, set()).update(claims[name].intersection(values))
        for name in rule.placeholders:
            kept.setdefault(name, set()).update(claims.get(name, ()))
    return kept


def _fill(template: str, claims: Claims) -> Iterator[str]:
    choices = [
        sorted(map(_escaped, claims.get(found[1], ())))
        if (found := _PLACEHOLDER.fullmatch(segment))
        else [segment]
        for segment in template.split("/")
    ]
    return filter(is_space_pattern, map("/".join, itertools.product(*choices)))


def _escaped(value: str) -> str:
    """One part of a space's name. Different values give different parts, and never a * or a /."""
    text = re.sub(r"[^A-Za-z0-9_.@+|-]", lambda c: "=" + c[0].encode().hex("=").upper(), value)
    return text if len(text) <= MAX_SEGMENT else "==" + hashlib.sha256(value.encode()).hexdigest()


def _values(payload: Mapping[str, Any], name: str) -> set[str]:
    found = _look_up(payload, name)
    if name in ("scope", "scp") and isinstance(found, str):
        found = found.split()
    return {*map(_text, found if isinstance(found, list) else [found])} - {""}


def _look_up(node: Any, path: str) -> Any:
    """A dot leads into an object, but may also be part of a name, as in Auth0's URLs."""
    if not isinstance(node, Mapping):
        return None
    if path in node:
        return node[path]
    inner = (
        _look_up(value, path.removeprefix(f"{name}."))
        for name, value in node.items()
        if path.startswith(f"{name}.")
    )
    return next((each for each in inner if each is not None), None)


def _text(value: Any) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return value if isinstance(value, str) else ""


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
