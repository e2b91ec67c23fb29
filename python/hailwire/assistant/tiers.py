"""Picks a tier from the words alone. It leans to balanced, where a wrong guess costs least."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from hailwire.rpc.errors import PermissionDenied
from hailwire.sdk.mesh import Mesh
from hailwire.v1.feedback_pb2 import FEEDBACK_KIND_HARD_PHRASE, ListFeedbackRequest
from hailwire.v1.model_pb2 import TIER_BALANCED, TIER_HIGH, TIER_LOW, Tier

LEARNT_PHRASES = 20
NAMED = {"low": TIER_LOW, "balanced": TIER_BALANCED, "high": TIER_HIGH}
NAMES = {tier: name for name, tier in NAMED.items()}

# Not "yes" or "ok": those often set work going.
_SMALL_TALK = re.compile(r"(?i)\W*(hi|hello|hey|thanks|thank you|good (morning|night)|bye)\W*")
_HARD = re.compile(
    r"(?im)\b(prove|derive|debug|refactor|analy[sz]e|trade-?offs?|architecture|algorithm|optimi[sz]e"
    r"|step by step|think (hard|carefully))\b|```|^ {0,3}3[.)] "
)


class Choice(NamedTuple):
    tier: Tier.ValueType
    reason: str
    """It quotes nobody, so that forgetting need not find it."""
    is_hard: bool = False


async def hard_phrases(mesh: Mesh) -> list[str]:
    """The latest that dreams have learnt."""
    request = ListFeedbackRequest(kind=FEEDBACK_KIND_HARD_PHRASE, page_size=LEARNT_PHRASES)
    try:
        return [
            e.comment for e in (await mesh.send("FeedbackService/ListFeedback", request)).feedback
        ]
    except PermissionDenied:
        return []


def choose_tier(text: str, learnt: Iterable[str], asked: str, follows_hard: bool) -> Choice:
    signs = {found[0].lower() for found in _HARD.finditer(text)}
    signs.update(filter(text.lower().__contains__, learnt))
    is_hard = len(signs) >= 2
    if asked in NAMED:
        return Choice(NAMED[asked], "the caller asked for it", is_hard)
    if len(text) < 40 and _SMALL_TALK.fullmatch(text):
        return Choice(TIER_LOW, "the message is small talk")
    if is_hard:
        return Choice(TIER_HIGH, f"the message has {len(signs)} signs of hard work", is_hard)
    if follows_hard:  # A follow-up to a hard question is often short.
        return Choice(TIER_HIGH, "the message follows a hard one")
    return Choice(TIER_BALANCED, "the message is neither small talk nor hard work")
