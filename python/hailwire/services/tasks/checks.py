"""What field rules cannot say about a request."""

from hailwire.rpc.json_text import load_json
from hailwire.v1.message_pb2 import Message
from hailwire.v1.task_pb2 import StartTaskRequest


def check_start(request: StartTaskRequest) -> None:
    check_message(request.message)
    if request.metadata_json:
        load_json(request.metadata_json, "metadata_json")


def check_message(message: Message) -> None:
    for position, part in enumerate(message.parts):
        if part.HasField("data_json"):
            load_json(part.data_json, f"message.parts[{position}].data_json")
