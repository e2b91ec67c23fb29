"""Everything that `make bench` measures, with its targets.

To add a comparison, write Hailwire's side (see calls.py), a peer (see peers/), and a row below.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tools.bench import calls, sizes, startup
from tools.bench.load import Sample
from tools.bench.peer import Peer
from tools.bench.results import Reading, Row


@dataclass(frozen=True)
class Scenario:
    name: str
    measure_round: Callable[[float], Iterator[Reading]]
    """Takes the seconds that one load lasts."""
    peer: Peer | None = None


def comparison(
    name: str, hailwire: Callable[[int, float], Sample], peer: Peer, targets: dict[int, float]
) -> Scenario:
    """`targets` maps a number in flight to the least ratio of Hailwire's rate to the peer's."""

    def measure_round(seconds: float) -> Iterator[Reading]:
        for in_flight, target in targets.items():
            row = Row(name, in_flight, times_peer=target)
            yield Reading(row, hailwire(in_flight, seconds), peer.measure(in_flight, seconds))

    return Scenario(name, measure_round, peer)


AUTOGEN = Peer(
    "AutoGen's gRPC runtime",
    module="autogen_grpc",
    servers=("host", "agent"),
    packages=("autogen-ext", "grpcio"),
    pins="autogen.txt",
)
# It shares our venv, so that both sides always run the same grpcio.
BARE_GRPC = Peer(
    "a bare grpc.aio echo server", module="bare_grpc", servers=("serve",), packages=("grpcio",)
)

SCENARIOS = [
    comparison("routed-call", calls.routed, AUTOGEN, {64: 4, 1: 1}),
    comparison("hosted-call", calls.hosted, BARE_GRPC, {64: 0.7, 1: 0.7}),
    Scenario("startup", startup.measure),
    Scenario("sizes", sizes.measure),
]
