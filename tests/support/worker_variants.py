"""Runs the Python conformance worker with one change to the SDK, which the argument names."""

import asyncio
import os
import runpy
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

import hailwire
from hailwire.bus.grpc_transport import call_without_exchange, open_channel
from hailwire.sdk.tasks import task, unknown_outcomes
from hailwire.sdk.tasks.compensation import CompensationRun
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.v1 import journal_pb2 as kinds


def after_init(kind, change):
    init = kind.__init__

    def init_and_change(self, *arguments):
        init(self, *arguments)
        change(self)

    kind.__init__ = init_and_change


def leave_out(*left_out):
    add = History._add
    History._add = lambda self, entry: entry.kind in left_out or add(self, entry)


def makes_plain_calls(_):
    """No fault: it does without Exchange."""

    class PlainPeer:
        address = ""

        def __init__(self, key):
            self.closed = asyncio.get_running_loop().create_future()
            self._channel = open_channel(os.environ["HAILWIRE_URL"], None)
            self._headers = {"authorization": f"Bearer {key}"}

        def dispatch(self, request, call):
            return call_without_exchange(self._channel, request, call, self._headers)

        def close(self, reason):
            pass

    async def dial(key, _):
        return PlainPeer(key)

    sys.modules[hailwire.connect.__module__].grpc_dial = lambda *_: dial


def forgets_results(_):
    leave_out(kinds.ENTRY_KIND_INTENT, kinds.ENTRY_KIND_RESULT)


def does_not_wait_for_the_intent(_):
    async def committed(self):
        self._send_soon()
        return True

    JournalWriter.committed = committed


def repeats_unsafe_steps(_):
    leave_out(kinds.ENTRY_KIND_INTENT)


def ignores_arguments(_):
    task._step_digest = lambda *_: b"always the same"


def replays_in_the_order_of_beginning(_):
    def reorder(history):
        events = sorted(history.to_replay, key=lambda event: event.step)
        history.to_replay = deque(event._replace(begun_count=0) for event in events)

    after_init(History, reorder)


def repeats_output(_):
    leave_out(kinds.ENTRY_KIND_OUTPUT)


def forgets_failed_tries(_):
    after_init(History, lambda history: history.failed_tries.clear())


def undoes_in_the_order_of_doing(_):
    after_init(CompensationRun, lambda undoing: undoing._steps.reverse())


def lets_a_catch_swallow_doubt(_):
    unknown_outcomes.is_expected = lambda: True
    task.OutcomeUnknown = RuntimeError


def ignores_aborted(_):
    class Heedless:
        def __init__(self, peer):
            self._peer = peer

        async def dispatch(self, request, call):
            with suppress(hailwire.Aborted):
                await self._peer.dispatch(request, call)

    after_init(JournalWriter, lambda writer: setattr(writer, "_peer", Heedless(writer._peer)))


def ignores_cancels(_):
    Execution.lose = lambda self, stops_steps: None


def declares_no_limit(agent):
    for handler in agent.card.handlers:
        handler.ClearField("limit")


async def serve(agent):
    async with hailwire.connect() as mesh, agent.serve(mesh):
        await asyncio.Event().wait()


if __name__ == "__main__":
    worker = runpy.run_path(str(Path(__file__).parents[2] / "examples/conformance_worker.py"))
    globals()[sys.argv[1]](worker["agent"])
    asyncio.run(serve(worker["agent"]))
