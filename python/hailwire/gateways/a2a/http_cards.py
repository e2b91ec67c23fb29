"""Serves agents' cards, so that they can be cached."""

import hashlib
from email.utils import formatdate

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hailwire.gateways.a2a.cards import Cards


class HttpCards:
    def __init__(self, cards: Cards) -> None:
        self._cards = cards
        self._first_served: dict[tuple[str, bool], tuple[str, str]] = {}

    def respond(self, agent: str, request: Request, is_old: bool) -> Response:
        response = JSONResponse(agent_card_to_dict(self._cards.build(agent, is_old)))
        tag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
        caching = {"etag": tag, "cache-control": "max-age=60", "vary": "A2A-Version"}
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=caching)
        if self._first_served.get(key := (agent, is_old), ("", ""))[0] != tag:
            self._first_served[key] = tag, formatdate(usegmt=True)
        response.headers.update(caching | {"last-modified": self._first_served[key][1]})
        return response
