"""Picks a tier from the words alone. It leans to balanced, where a wrong guess costs least."""

import re
from collections.abc import Iterable

from hailwire.rpc.errors import PermissionDenied
from hailwire.sdk.mesh import Mesh
from hailwire.v1.feedback_pb2 import FEEDBACK_KIND_HARD_PHRASE, ListFeedbackRequest
from hailwire.v1.model_pb2 import TIER_BALANCED, TIER_HIGH, TIER_LOW, Tier

LEARNT_PHRASES = 20
NAMED = {"low": TIER_LOW, "balanced": TIER_BALANCED, "high": TIER_HIGH}

# Not "yes" or "ok": those often set work going.
_SMALL_TALK = re.compile(r"(?i)\W*(hi|hello|hey|thanks|thank you|good (morning|night)|bye)\W*")
_HARD = re.compile(
    r"(?im)\b(prove|derive|debug|refactor|analy[sz]e|trade-?offs?|architecture|algorithm|optimi[sz]e"
    r"|step by step|think (hard|carefully))\b|```|^ {0,3}3[.)] "
)


async def hard_phrases(mesh: Mesh) -> list[str]:
    """The latest that dreams have learnt."""
    request = ListFeedbackRequest(kind=FEEDBACK_KIND_HARD_PHRASE, page_size=LEARNT_PHRASES)
    try:
        return [
            e.comment for e in (await mesh.send("FeedbackService/ListFeedback", request)).feedback
        ]
    except PermissionDenied:
        return []


def choose_tier(text: str, learnt: Iterable[str]) -> Tier.ValueType:
    if len(text) < 40 and _SMALL_TALK.fullmatch(text):
        return TIER_LOW
    signs = {found[0].lower() for found in _HARD.finditer(text)}
    signs.update(filter(text.lower().__contains__, learnt))
    return TIER_HIGH if len(signs) >= 2 else TIER_BALANCED
