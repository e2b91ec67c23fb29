"""Turns an item into its row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hailwire.search.analysis import analyse
from hailwire.search.entries import pack
from hailwire.services.items.kinds import TURN, WORKING_ENTRY, Kind, conversation_item_id


class Reading(NamedTuple):
    """What is slow to work out from a text, done before a write so that it holds up no other."""

    terms: list[str]
    vector_model: str = ""
    vector: bytes | None = None


class Content(NamedTuple):
    """The columns that a tombstone lacks, in order."""

    name: bytes | None = None
    expire_micros: int | None = None
    vector_model: str | None = None
    body: bytes | None = None
    entry: bytes | None = None
    vector: bytes | None = None
    bulk: bytes | None = None


def content_of(kind: Kind, item: Any, readings: Mapping[str, Reading]) -> Content:
    text, bulk, entry = kind.searched_text(item), None, None
    reading = readings.get(text) or Reading(analyse(text))
    if kind.labels_of:
        entry = pack(reading.terms, kind.labels_of(item), kind.numbers_of(item))
    if kind.bulk_field and (value := getattr(item, kind.bulk_field)):
        bulk = kind.message_type(**{kind.bulk_field: value}).SerializeToString()
        item = outline(kind, item)
    return Content(
        name=kind.name_of(item),
        expire_micros=item.expire_time.ToMicroseconds() if kind is WORKING_ENTRY else None,
        vector_model=reading.vector_model if kind.is_embedded else None,
        body=item.SerializeToString(),
        entry=entry,
        vector=reading.vector,
        bulk=bulk,
    )


def item_of(kind: Kind, body: bytes, bulk: bytes | None = None) -> Any:
    return kind.message_type.FromString(bytes(body) + (bulk or b""))


def copy_of(item: Any) -> Any:
    copy = type(item)()
    copy.CopyFrom(item)
    return copy


def outline(kind: Kind, item: Any) -> Any:
    (copy := copy_of(item)).ClearField(kind.bulk_field)
    return copy


def source_ids_of(kind: Kind, item: Any) -> set[str]:
    """What takes the item with it when it is forgotten."""
    if not (provenance := getattr(item, "provenance", None)):
        return set()
    source_ids, conversation_id = set(provenance.source_ids), provenance.conversation_id
    if conversation_id and not (kind is TURN and item.conversation_id == conversation_id):
        source_ids.add(conversation_item_id(conversation_id))
    return source_ids
