"""Cuts a chat down to a budget, without ever parting a tool call from its result."""

from collections.abc import Sequence

from hailwire.assistant.messages import Said, rounds_of, shortened, size_bytes

LEAST_CHARACTERS = 400
# An earlier exchange is left out rather than squeezed below this.
LEAST_EXCHANGE_BYTES = 4000


def fit(
    history: Sequence[Sequence[Said]], question: Said, since: Sequence[Said], room_bytes: int
) -> list[Said]:
    """First old exchanges go, then the middles of long texts, then this turn's early rounds."""
    current = [question, *since]
    room_bytes -= sum(map(size_bytes, current))
    if room_bytes < 0:
        return _squeezed(current, room_bytes + sum(map(size_bytes, current)))
    for exchange in reversed(history):
        if (size := sum(map(size_bytes, exchange))) > room_bytes:
            exchange = _squeezed(list(exchange), room_bytes * 3 // 4)
            if (size := sum(map(size_bytes, exchange))) > room_bytes or size < LEAST_EXCHANGE_BYTES:
                break
        room_bytes -= size
        current[:0] = exchange
    return current


def _squeezed(messages: list[Said], room_bytes: int) -> list[Said]:
    limit, cut = max(len(each["text"]) for each in messages), messages
    while sum(map(size_bytes, cut)) > room_bytes and limit > LEAST_CHARACTERS:
        limit = max(LEAST_CHARACTERS, limit * 3 // 4)
        cut = [each | {"text": shortened(each["text"], limit)} for each in messages]
    question = cut[0]
    kept: list[Said] = []
    room_bytes -= size_bytes(question)
    for each in reversed(rounds_of(cut[1:])):
        room_bytes -= sum(map(size_bytes, each))
        if room_bytes < 0 and kept:
            break
        kept[:0] = each
    return [question, *kept]
