"""Works out a person's claims from the tokens that they have shown.

A provider may put a claim in its ID tokens or its access tokens alone, and may also leave out a
claim that has become empty. So a missing claim counts as empty only in a kind of token that has
carried it before.
"""

from hailwire.services.keys.oidc.rules import Claims
from hailwire.services.keys.oidc.tokens import Token
from hailwire.v1.key_pb2 import Person, PersonClaim, TokenClaims


def claims_of(holder: Person | TokenClaims) -> Claims:
    return {each.name: set(each.values) for each in holder.claims}


def with_token(stored: Person, token: Token, is_id_token: bool) -> Person:
    person = Person()
    person.CopyFrom(stored)
    same_kind = next((each for each in person.tokens if each.is_id_token == is_id_token), None)
    kept = same_kind or person.tokens.add(is_id_token=is_id_token)
    carried = (name for name, values in token.claims.items() if values)
    kept.carried_names[:] = sorted({*kept.carried_names, *carried})
    was = kept.issue_time.ToMicroseconds()
    if token.issue_micros >= was:
        earlier = claims_of(kept) if token.issue_micros == was else {}
        _set_claims(kept, _common(earlier, token.claims))
        kept.issue_time.FromMicroseconds(token.issue_micros)

    merged: Claims = {}
    person.ClearField("issue_time")
    for each in sorted(person.tokens, key=lambda each: each.issue_time.ToMicroseconds()):
        said = {n: values for n, values in claims_of(each).items() if n in each.carried_names}
        merged = _common(merged, said) if each.issue_time == person.issue_time else merged | said
        person.issue_time.CopyFrom(each.issue_time)
    _set_claims(person, merged)
    return person


def _common(one: Claims, other: Claims) -> Claims:
    """Of two tokens from the same second, only what both say counts."""
    return one | {name: values & one.get(name, values) for name, values in other.items()}


def _set_claims(holder: Person | TokenClaims, claims: Claims) -> None:
    del holder.claims[:]
    holder.claims.extend(PersonClaim(name=n, values=sorted(v)) for n, v in sorted(claims.items()))
