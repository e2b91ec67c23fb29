"""The least that a broker must allow the holder of one key."""

import base64
import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import Any

from hailwire.bus.brokers import names
from hailwire.v1.key_pb2 import Key


def nats_user(key: Key, agents: Sequence[str], prefix: str, password: str) -> dict[str, Any]:
    """An entry for `authorization.users`."""
    mailbox = names.mailbox(key.public_key)
    publish = [f"{prefix}.to.>"]
    for agent in agents:
        stream = f"{prefix}-{names.queue_name(agent, key.spaces)}"
        publish += [f"$JS.API.CONSUMER.MSG.NEXT.{stream}.*", f"$JS.ACK.{stream}.>"]
    subscribe = [f"{prefix}.to.{mailbox}.*", f"{prefix}.in.{mailbox}.>"]
    permissions = {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}
    return {"user": key.name, "password": password, "permissions": permissions}


def rabbitmq_definitions(
    key: Key, agents: Sequence[str], prefix: str, password: str, vhost: str
) -> dict[str, Any]:
    """For `rabbitmqctl import_definitions`."""
    exchange = rf"{prefix}\.to"
    own = rf"{exchange}\.{names.mailbox(key.public_key)}\.[0-9a-f]+"
    queues = [re.escape(f"{prefix}.events.{names.queue_name(a, key.spaces)}") for a in agents]
    salt = secrets.token_bytes(4)
    digest = base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest()).decode()
    user = {
        "name": key.name,
        "password_hash": digest,
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "tags": [],
    }
    permission = {
        "user": key.name,
        "vhost": vhost,
        "configure": f"^{own}$",
        "write": f"^({exchange}|{own})$",
        "read": f"^({'|'.join([exchange, own, *queues])})$",
    }
    return {"users": [user], "permissions": [permission]}
