"""The user's message, as a model takes it."""

import io
from collections.abc import Sequence

from hailwire.sdk.mesh import Mesh
from hailwire.v1.file_pb2 import GetFileRequest
from hailwire.v1.message_pb2 import Message, Part

MAX_TEXT_FILE_BYTES = 400_000
UNREAD = "(You cannot see what it holds. Give its file id to a tool, or tell the user so.)"


def images_of(message: Message) -> list[Part]:
    return [
        part for part in message.parts if part.media_type.startswith("image/") and not part.text
    ]


def text_of(message: Message) -> str:
    """With attachments by name."""
    return "\n".join(part.text or part.data_json or _label(part) for part in message.parts)


async def attached_text(mesh: Mesh, parts: Sequence[Part]) -> str:
    """The attachments that are text. A stored file never changes, so this needs no record."""
    texts = []
    for part in parts:
        if label := "" if part.media_type.startswith("image/") else _label(part):
            text = await _read(mesh, part)
            texts.append(f"\n\n{label}\n{text or UNREAD}")
    return "".join(texts)


async def _read(mesh: Mesh, part: Part) -> str:
    if not (part.media_type.startswith("text/") or part.media_type.endswith("json")):
        return ""
    content = io.BytesIO(part.raw)
    if part.file_id:
        found = await mesh.send("FileService/GetFile", GetFileRequest(id=part.file_id))
        if found.file.size_bytes <= MAX_TEXT_FILE_BYTES:
            await mesh.download(part.file_id, content)
    return content.getvalue().decode("utf-8-sig", "replace")


def _label(part: Part) -> str:
    if part.WhichOneof("content") in ("text", "data_json", None):
        return ""
    facts = [part.filename, part.media_type, part.url, part.file_id and f"file id {part.file_id}"]
    return f"[attached: {', '.join(filter(None, facts))}]"
