"""A LangGraph agent, made durable in its last line. It needs no checkpointer.

    pip install langchain langchain-openai
    export LLM_ENDPOINT=... LLM_API_KEY=... LLM_MODEL_ID=...    # Any OpenAI-compatible API.
    hailwire run examples/langgraph_agent.py
    hailwire tasks start travel "Book Oslo and Bergen" --wait

The file bookings.log stands for a hotel's booking system.
"""

import os
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from hailwire.frameworks import durable

model = ChatOpenAI(
    base_url=os.environ["LLM_ENDPOINT"],
    api_key=SecretStr(os.environ["LLM_API_KEY"]),
    model=os.environ["LLM_MODEL_ID"],
    stream_usage=True,
)


def book_hotel(city: str, nights: int = 1) -> str:
    """Book a hotel room."""
    with Path("bookings.log").open("a", encoding="utf-8") as log:
        print(city, file=log)
    return f"Booked {nights} night(s) in {city}."


agent = durable(create_agent(model, [book_hotel]), name="travel", description="Books hotels.")
