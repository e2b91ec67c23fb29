"""A key's secret string: the seed of its Ed25519 key pair, then the server's public key."""

import base64
import re
from typing import NamedTuple

from hailwire.rpc.errors import Unauthenticated

_SECRET = re.compile(r"hw_([A-Za-z0-9_-]{86})")


class Secret(NamedTuple):
    seed: bytes
    server_public_key: bytes


def format_secret(seed: bytes, server_public_key: bytes) -> str:
    return "hw_" + base64.urlsafe_b64encode(seed + server_public_key).decode().rstrip("=")


def parse_secret(secret: str) -> Secret:
    if not secret:
        raise Unauthenticated(
            'this call needs a key: send "authorization: Bearer KEY"; `hailwire key` prints one'
        )
    if not (found := _SECRET.fullmatch(secret)):
        raise Unauthenticated('that is not a Hailwire key, which is "hw_" and 86 more characters')
    raw = base64.urlsafe_b64decode(found[1] + "==")
    return Secret(raw[:32], raw[32:])
