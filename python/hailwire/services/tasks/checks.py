"""What field rules cannot say about a request."""

from hailwire.rpc.json_text import load_json
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import Artifact, Message
from hailwire.v1.task_pb2 import StartTaskRequest


def check_start(request: StartTaskRequest) -> None:
    check_message(request.message)
    if request.metadata_json:
        load_json(request.metadata_json, "metadata_json")


def check_message(message: Message) -> None:
    _check_content(message, "message", allows_nan=False)


def check_entry(entry: JournalEntry) -> None:
    """NaN passes, since a handler's pydantic model may be set to write it."""
    payload = entry.payload
    if text := payload.json:
        load_json(text, "payload.json", True)
    if text := payload.step_arguments_json:
        load_json(text, "payload.step_arguments_json", True)
    if payload.HasField("message"):
        _check_content(payload.message, "payload.message", allows_nan=True)
    if payload.HasField("artifact"):
        _check_content(payload.artifact, "payload.artifact", allows_nan=True)
    if entry.HasField("prompt"):
        for name in ("arguments_json", "result_schema_json"):
            load_json(getattr(entry.prompt, name) or "{}", f"prompt.{name}", True)


def _check_content(content: Message | Artifact, path: str, allows_nan: bool) -> None:
    if text := content.metadata_json:
        load_json(text, f"{path}.metadata_json", allows_nan)
    for position, part in enumerate(content.parts):
        if part.HasField("data_json"):
            load_json(part.data_json, f"{path}.parts[{position}].data_json", allows_nan)
        if text := part.metadata_json:
            load_json(text, f"{path}.parts[{position}].metadata_json", allows_nan)
