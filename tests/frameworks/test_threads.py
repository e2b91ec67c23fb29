"""The wrappers around threads must suit those of error trackers and tracers, which come first."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from threading import Thread

import pytest

from hailwire.frameworks.threads import guard_threads, thread_check

span = ContextVar("span", default=None)


@pytest.fixture
def submitted_spans(monkeypatch):
    """Wraps both methods as Sentry does, and then guards them, until the test ends."""
    start, submit, spans = Thread.start, ThreadPoolExecutor.submit, []

    def traced_start(self):
        run = getattr(self.run, "__func__", self.run)
        self.run = lambda: run(self)
        start(self)

    def traced_submit(self, *args):
        spans.append(span.get())
        return submit(self, *args)

    monkeypatch.setattr(Thread, "start", traced_start)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", traced_submit)
    guard_threads.__wrapped__(lambda: print)
    return spans


def test_a_traced_thread_runs_with_the_check(submitted_spans):
    seen = []
    thread = Thread(target=lambda: seen.append(thread_check.get()))
    thread.start()
    thread.join()

    assert seen == [print]


def test_a_tracer_sees_the_context_that_submits_work(submitted_spans):
    token = span.set("refund")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(thread_check.get).result(timeout=30) is print
    span.reset(token)

    assert submitted_spans == ["refund"]
