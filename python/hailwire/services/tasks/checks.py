"""What field rules cannot say about a request."""

from google.protobuf.timestamp_pb2 import Timestamp

from hailwire.rpc.errors import InvalidArgument
from hailwire.rpc.json_text import load_json
from hailwire.v1.journal_pb2 import Allowance
from hailwire.v1.message_pb2 import Message
from hailwire.v1.task_pb2 import StartTaskRequest


def check_start(request: StartTaskRequest) -> None:
    check_message(request.message)
    check_allowance(request.allowance)
    if request.metadata_json:
        load_json(request.metadata_json, "metadata_json")


def check_message(message: Message) -> None:
    for position, part in enumerate(message.parts):
        if part.HasField("data_json"):
            load_json(part.data_json, f"message.parts[{position}].data_json")


def check_allowance(allowance: Allowance) -> None:
    if allowance.HasField("deadline_time"):
        check_time(allowance.deadline_time, "allowance.deadline_time")


def check_time(time: Timestamp, field: str) -> None:
    try:
        time.ToMicroseconds()
    except ValueError:
        raise InvalidArgument.for_fields("bad time", [(field, "is out of range")]) from None
