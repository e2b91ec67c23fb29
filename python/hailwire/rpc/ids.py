import secrets
import time


def new_id() -> str:
    """Unguessable, and ordered by time so that database indexes grow at one end."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"
