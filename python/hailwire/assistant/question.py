"""The user's message, as a model takes it."""

import io
from collections.abc import Sequence

from hailwire.sdk.mesh import Mesh
from hailwire.v1.file_pb2 import GetFileRequest
from hailwire.v1.message_pb2 import Message, Part

MAX_TEXT_FILE_BYTES = 400_000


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
        if part.media_type.startswith("text/") or part.media_type.endswith("json"):
            content = io.BytesIO(part.raw)
            if part.file_id:
                found = await mesh.send("FileService/GetFile", GetFileRequest(id=part.file_id))
                if found.file.size_bytes <= MAX_TEXT_FILE_BYTES:
                    await mesh.download(part.file_id, content)
            if text := content.getvalue().decode("utf-8-sig", "replace"):
                texts.append(f"\n\n{_label(part)}\n{text}")
    return "".join(texts)


def _label(part: Part) -> str:
    if part.WhichOneof("content") in ("text", "data_json", None):
        return ""
    facts = [part.filename, part.media_type, part.url, part.file_id and f"file id {part.file_id}"]
    return f"[attached: {', '.join(filter(None, facts))}]"
