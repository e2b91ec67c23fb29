"""What things are called on a broker."""

import hashlib
import re
import secrets
from collections.abc import Iterable

ADDRESS = re.compile(r"[0-9a-f]{16}\.[0-9a-f]{16}")


def mailbox(public_key: bytes) -> str:
    """The first half of each address of one key, so that the broker can confine the key to them."""
    return _digest(public_key)


def new_address(mailbox: str) -> str:
    return f"{mailbox}.{secrets.token_hex(8)}"


def server_address(server_public_key: bytes) -> str:
    return f"{mailbox(server_public_key)}.{'0' * 16}"


def queue_name(agent: str, spaces: Iterable[str]) -> str:
    return f"{agent}-{_digest(' '.join(sorted(set(spaces))).encode())}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
