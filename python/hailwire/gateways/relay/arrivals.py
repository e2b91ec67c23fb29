"""What both ends of a relay need to know about a call."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from hailwire.rpc.call import ACTING_FOR_HEADER
from hailwire.rpc.method import method_at
from hailwire.rpc.middleware import LEASE_METHODS
from hailwire.v1.relay_pb2 import Arrival

PART_BYTES = 256 * 1024
EXCHANGE = "/hailwire.v1.BusService/Exchange"
FOLLOW_LEADER, RELAY_GRPC, RELAY_HTTP, READ_INPUT, DRAIN_FOLLOWER = (
    method_at(f"/hailwire.v1.RelayService/{name}")
    for name in ("FollowLeader", "RelayGrpc", "RelayHttp", "ReadInput", "DrainFollower")
)


def parts_of(data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each with whether more follow. An item too large for a frame would end the whole link."""
    for start in range(0, len(data) or 1, PART_BYTES):
        yield data[start : start + PART_BYTES], start + PART_BYTES < len(data)


def flattened(headers: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
    return itertools.chain.from_iterable(headers)


def paired(headers: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    return [*zip(headers[::2], headers[1::2], strict=True)]


def finishes_work(arrival: Arrival) -> bool:
    """Such a call is taken during a drain, since others wait for it."""
    is_for_another = ACTING_FOR_HEADER.encode() in arrival.headers[::2]
    return is_for_another or arrival.path.rpartition("/")[2] in LEASE_METHODS
