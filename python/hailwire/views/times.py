from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp


def local_time(instant: Timestamp) -> str:
    return f"{instant.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S}"
