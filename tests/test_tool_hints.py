"""Tools whose type hints are text, and name things that are missing at run time."""

from __future__ import annotations

import functools
from datetime import date
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from hailwire import Agent
from hailwire.testing import local_mesh

if TYPE_CHECKING:
    from decimal import Decimal

    from hailwire import ToolCall


async def test_a_missing_name_spoils_no_other_hint():
    class Order(BaseModel):
        day: date

    def year(order: Order, call: ToolCall, offset: int = 0) -> Decimal:
        return [isinstance(order, Order), order.day.year + offset, call.tool]

    agent = Agent("shop")
    agent.tool(name="year")(functools.partial(year, offset=1))

    async with local_mesh() as mesh, agent.serve(mesh):
        result = await mesh.call("shop.year", order={"day": "2026-01-01"})

    assert result == [True, 2027, "shop.year"]


def test_a_parameter_of_a_missing_type_is_refused():
    def pay(amounts: list[Decimal]) -> None:
        pass

    with pytest.raises(TypeError, match=r"shop\.pay takes amounts, whose type Decimal is not"):
        Agent("shop").tool(pay)
