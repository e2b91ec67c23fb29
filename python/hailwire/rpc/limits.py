"""The size limit that holds on every wire."""

from hailwire.rpc.errors import ResourceExhausted

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 64 * 1024


def check_size(size_bytes: int, what: str) -> None:
    if size_bytes > MAX_MESSAGE_BYTES:
        raise ResourceExhausted(
            f"{what} is {size_bytes:,} bytes, over the limit of 4 MiB for one message; "
            "larger content goes through FileService"
        )
