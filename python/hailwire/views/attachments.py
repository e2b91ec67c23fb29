"""Files that go with a message, and files that a result names or holds."""

import base64
import hashlib
import mimetypes
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from hailwire.v1.journal_pb2 import Payload
from hailwire.v1.message_pb2 import Part

SAMPLE_BYTES = 8192
# A shorter string with no padding is more likely a word or an id.
MIN_BASE64_CHARACTERS = 64

_STORED_ID = re.compile(r"[0-9a-z]{1,64}")
_MAY_NAME_A_FILE = re.compile(r'"(?:file_id|is_complete|filename)"')
_IDENTIFIER = re.compile(r"[0-9a-z_-]+|[0-9A-F]+")
_BASE64_STRING = re.compile(r'"([A-Za-z0-9_-]+)(={0,2})"')


def media_type_of(name: str, start: bytes) -> str:
    """Names such as a.toml do not tell an agent that the file is text."""
    guessed = mimetypes.guess_type(name)[0] or ""
    if guessed.startswith(("text/", "image/")) or guessed.endswith(("json", "pdf")):
        return guessed
    return guessed if b"\0" in start[:SAMPLE_BYTES] else "text/plain"


def is_file(part: Part) -> bool:
    return part.WhichOneof("content") in ("file_id", "url", "raw")


def content_digest(part: Part) -> str:
    """Names a file that was given as bytes, which has no id."""
    return hashlib.sha256(part.raw).hexdigest()[:32]


def files_in(result_json: str) -> list[Part]:
    """The files in a handler's or a tool's result: stored files, parts, or bytes alone."""
    if data := _bytes_in(result_json):
        return [Part(raw=data, filename="result")]
    if not _MAY_NAME_A_FILE.search(result_json):
        return []
    try:
        found = _files_within(from_json(result_json))
    except ValueError:
        return []
    return [*{part.file_id or part.url or part.raw: part for part in found}.values()]


def files_among(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        yield from [part] if is_file(part) else files_in(part.data_json)


def files_of(payload: Payload) -> list[Part]:
    parts = (*payload.message.parts, *payload.artifact.parts)
    return [*files_among(parts), *files_in(payload.json)]


def _bytes_in(result_json: str) -> bytes:
    """JSON has bytes only as base64, which nothing marks, so this goes by the look of a string."""
    if not (found := _BASE64_STRING.fullmatch(result_json)):
        return b""
    text, padding = found.groups()
    is_likely = padding or (len(text) >= MIN_BASE64_CHARACTERS and not _IDENTIFIER.fullmatch(text))
    with suppress(ValueError):
        return base64.urlsafe_b64decode(text + padding) if is_likely else b""
    return b""


def _files_within(value: Any) -> Iterator[Part]:
    if isinstance(value, dict) and (part := _as_file(value)):
        yield part
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _files_within(each)


def _as_file(members: dict[str, Any]) -> Part | None:
    texts = {name: each for name, each in members.items() if isinstance(each, str)}
    part = Part(filename=texts.get("filename") or texts.get("name", ""))
    part.media_type = texts.get("media_type", "")
    is_part = {"filename", "metadata_json"} <= members.keys()
    is_stored = {"is_complete", "size_bytes"} <= members.keys()
    if _STORED_ID.fullmatch(file_id := texts.get("id" if is_stored else "file_id", "")):
        part.file_id = file_id
    elif is_part and "url" in texts:
        part.url = texts["url"]
    elif is_part and "raw" in texts:
        with suppress(ValueError):
            part.raw = base64.b64decode(texts["raw"])
    return part if is_file(part) else None
