"""The short form of the fault run. `make faults` is the full one."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, program

pytestmark = pytest.mark.slow


def fault_run(folder, *options):
    command = [sys.executable, "-m", "tools.faults", "--kills", "15", "--seed", "1", *options]
    env = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as run:
        try:
            output = run.communicate()[0]
        finally:
            run.terminate()  # Not a kill, so that after a timeout it still ends its children.
    return run.returncode, output


@pytest.mark.timeout(300)  # A stuck task takes a while to be reported.
@pytest.mark.parametrize("wire", ["grpc", "nats", "amqp"])
def test_kills_lose_no_work_and_repeat_no_effect(tmp_path, wire):
    if wire != "grpc":
        program({"nats": "nats-server", "amqp": "rabbitmq-server"}[wire])

    status, output = fault_run(tmp_path, "--wire", wire)

    assert status == 0, output
    assert "2 server kills, 1 worker freezes, 13 worker kills" in output
    assert "unknown outcomes: 0" not in output, "no kill met an unsafe step"


def test_without_intents_the_run_finds_a_repeated_effect(tmp_path):
    status, output = fault_run(tmp_path, "--without-intents")

    assert status == 1, output
    assert "repeated effect" in output
