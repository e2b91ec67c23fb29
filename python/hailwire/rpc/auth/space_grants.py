"""For a person to whom the sign-in rules give different grants in different spaces."""

from collections.abc import Iterable
from dataclasses import replace

from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.v1.key_pb2 import SpaceGrants


class GrantsBySpace:
    def __init__(self, given: Iterable[SpaceGrants]) -> None:
        self.given = list(given)
        self._rules = [(Patterns(each.spaces), tuple(each.grants)) for each in self.given]

    def get(self, space: str) -> Patterns:
        return Patterns(g for spaces, grants in self._rules if space in spaces for g in grants)

    def narrow(self, identity: Identity, space: str) -> Identity:
        """It lists only the grants that are left, so that a refusal says that the key lacks one."""
        own, here = identity.grants, self.get(space)
        grants = _GrantsInSpace(Patterns(own.listed).intersection(here), (own, here), own.key_name)
        grants.by_space = self
        return replace(identity, grants=grants)


class _GrantsInSpace(Patterns):
    by_space: GrantsBySpace


def hold_in(space: str, identity: Identity, grants: Iterable[str]) -> bool:
    """Whether those of these grants that the caller has in its call's space hold in another too."""
    own = identity.grants
    return not isinstance(own, _GrantsInSpace) or own.by_space.get(space).covers(
        each for each in grants if each in own
    )
