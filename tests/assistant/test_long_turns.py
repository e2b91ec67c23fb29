"""Turns that outgrow the model's window."""

import sqlite3
from contextlib import closing

import pytest

from hailwire.settings import Behaviour
from tests.support.chats import chat
from tests.support.scripted_model import call


async def test_no_cut_falls_between_the_results_of_one_round(unstarted, office, model):
    """The model refuses a parted pair. Uneven rounds move the cut from request to request."""
    small = {"usual": Behaviour(context_tokens=8000)}
    mesh = await (await unstarted.set(models=small).start(office)).connect()
    rounds = [
        [call("office__add", a=n, b=10**300 + k) for k in range(2 + n % 3)] for n in range(24)
    ]
    model.will(*rounds, "Added.")

    assert (await chat(mesh, "Add")).text == "Added."

    assert not model.faults
    first_rounds = {str(each["messages"][2:3]) for each in model.requests}
    assert len(first_rounds) > 6


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_the_database_grows_in_step_with_a_turn(unstarted, office, model):
    long = {"usual": Behaviour(max_iterations=500, context_tokens=900_000)}
    hailwire = await unstarted.set(models=long).start(office)
    mesh = await hailwire.connect()

    async def pages_after(count):
        model.will(*(call("office__add", a=n, b=10**500) for n in range(count)), "Added.")
        assert (await chat(mesh, "Add", conversation=str(count))).text == "Added."
        model.requests.clear()
        with closing(sqlite3.connect(hailwire.settings.data / "hailwire.db")) as database:
            return database.execute("PRAGMA page_count").fetchone()[0]

    start, shorter, longer = [await pages_after(count) for count in (1, 200, 400)]

    assert (longer - shorter) / (shorter - start) == pytest.approx(2, rel=0.2)
