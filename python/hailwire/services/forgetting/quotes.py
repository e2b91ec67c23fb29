"""The bytes by which a copy of an item can be told."""

import json
from collections.abc import Iterable
from typing import Any

from hailwire.services.items.kinds import CONVERSATION, SKILL, TURN, Kind
from hailwire.v1.journal_pb2 import JournalEntry

# Shorter texts turn up by chance, and more so those of small talk.
MIN_CHARACTERS = 8
MIN_TURN_CHARACTERS = 24
# A long text is known by its start, which also finds it where it has been cut short.
MAX_CHARACTERS = 200


def quotes_of(kind: Kind, item_id: str, versions: Iterable[Any]) -> set[bytes]:
    """Its text in each version, and its id as a field: plain, in JSON, and in JSON inside JSON.

    A bare id is only a reference, which gives nothing away.
    """
    if kind is CONVERSATION:
        return set()
    texts = {f'"id":{space}{json.dumps(item_id)}' for space in ("", " ")}
    for item in versions:
        for text in (kind.text_of(item), item.body if kind is SKILL else ""):
            if len(text := text.strip()) >= (
                MIN_TURN_CHARACTERS if kind is TURN else MIN_CHARACTERS
            ):
                texts.add(text[:MAX_CHARACTERS])
            elif text and kind is not TURN:
                texts.add(json.dumps(text, ensure_ascii=False))
    for _ in range(2):
        texts |= {json.dumps(t, ensure_ascii=only)[1:-1] for t in texts for only in (True, False)}
    return {JournalEntry(source_ids=[item_id]).SerializeToString(), *map(str.encode, texts)}
