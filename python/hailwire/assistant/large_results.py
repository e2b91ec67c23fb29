"""Puts a result that is too long into working memory in parts, and outlines it for the model."""

import re

from hailwire.assistant.messages import shortened
from hailwire.rpc.errors import PermissionDenied
from hailwire.sdk.mesh import Mesh
from hailwire.v1.working_memory_pb2 import SaveEntryRequest

MAX_PARTS = 30
TTL_SECONDS = 3600
HEADING_CHARACTERS = 80
# Where to cut, best first.
BREAKS = ("\n#", "\n\n", "\n", "},", " ")


async def set_aside(mesh: Mesh, key: str, text: str, size: int) -> str:
    parts = _split(text, size)
    lines = [
        f"This result has {len(text):,} characters. Read its parts with get_from_working_memory:"
    ]
    try:
        for number, part in enumerate(parts, 1):
            request = SaveEntryRequest(key=f"{key}/{number}", value=part, ttl_seconds=TTL_SECONDS)
            await mesh.send("WorkingMemoryService/SaveEntry", request)
            headings = re.findall(r"(?m)^#+ (.+)", part) or [part[: 2 * HEADING_CHARACTERS]]
            about = " ".join("; ".join(headings).split())[:HEADING_CHARACTERS]
            lines.append(f"- {request.key}: {about}")
    except PermissionDenied:
        return shortened(text, size)
    if missing := len(text) - sum(map(len, parts)):
        lines.append(f"The last {missing:,} characters were not kept.")
    return "\n".join([*lines, "It begins:", text[: size // 8]])


def _split(text: str, size: int) -> list[str]:
    parts: list[str] = []
    start = 0
    while start < len(text) and len(parts) < MAX_PARTS:
        end = start + size
        cuts = (text.rfind(each, start + size // 2, end) + 1 for each in BREAKS)
        end = end if end >= len(text) else next(filter(None, cuts), end)
        parts.append(text[start:end])
        start = end
    return parts
