"""The URLs through which a system with no key sends one task one kind of signal.

No URL is stored. Each ends with a token, which is a Subject and its MAC. The MAC's key comes from
the data key, which a rotation of the server key leaves as it is.
"""

import hmac
import secrets
from typing import NamedTuple

from hailwire.rpc.auth.key_derivation import Purpose, derive
from hailwire.rpc.errors import FailedPrecondition
from hailwire.services.keys.keyring import Keyring
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1.task_pb2 import GetSignalUrlRequest

PATH = "/signals/"
MAC_BYTES = 20
MAX_ROTATED_NAMES = 1000


class Subject(NamedTuple):
    first_id: str
    name: str
    nonce: str
    """The URL works only while the task's record has this for the name."""
    overseer_id: str
    """The key that asked for the URL, unless that key started the task."""


async def path_for(
    task_store: TaskStore, task: LiveTask, request: GetSignalUrlRequest, key_id: str
) -> str:
    name, nonces = request.name, task.record.signal_url_nonces
    if request.rotates:
        if name not in nonces and len(nonces) >= MAX_ROTATED_NAMES:
            raise FailedPrecondition(
                f"a task can rotate the URLs of at most {MAX_ROTATED_NAMES} signal names"
            )
        task_store.touch(task)
        nonces[name] = secrets.token_hex(4)
    overseer_id = "" if key_id == task.task.caller_id else key_id
    subject = Subject(task.task.first_id or task.id, name, nonces.get(name, ""), overseer_id)
    if subject.nonce:
        await task_store.committed()
    return PATH + _token_for(task_store.keyring, subject)


def subject_of(keyring: Keyring, token: str) -> Subject | None:
    """None unless this installation made the token."""
    head, _, tail = token.rpartition(".")
    (first_id, _, name), (_, nonce, overseer_id, *_) = head.partition("."), f"{tail}--".split("-")
    subject = Subject(first_id, name, nonce, overseer_id)
    is_ours = token.isascii() and hmac.compare_digest(token, _token_for(keyring, subject))
    return subject if is_ours else None


def _token_for(keyring: Keyring, subject: Subject) -> str:
    key = derive(keyring.data_key, Purpose.SIGNAL_URLS)
    mac = hmac.digest(key, " ".join(subject).encode(), "sha256")[:MAC_BYTES].hex()
    tail = f"{mac}-{subject.nonce}-{subject.overseer_id}".rstrip("-")
    return f"{subject.first_id}.{subject.name}.{tail}"
