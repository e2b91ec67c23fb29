"""`POST /signals/TOKEN`, which is how a system with no key calls `TaskService.SignalTask`."""

from dataclasses import replace

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from hailwire.gateways.error_responses import json_refusal
from hailwire.gateways.signal_bodies import UnsupportedBody, read_data
from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.rpc.call import Call
from hailwire.rpc.errors import (
    Error,
    FailedPrecondition,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unimplemented,
    retry_seconds_of,
)
from hailwire.rpc.method import method_at
from hailwire.rpc.router import Router
from hailwire.services.keys.keyring import Keyring
from hailwire.services.tasks.storage import records, restart_chains
from hailwire.services.tasks.waiting.signal_urls import PATH, Subject, subject_of
from hailwire.store.store import Store
from hailwire.v1.task_pb2 import SignalTaskRequest
from hailwire.v1.task_record_pb2 import TaskRecord

SIGNAL_TASK = method_at("/hailwire.v1.TaskService/SignalTask")
# What the journal shows as the sender.
ACTOR = "signal URL"


class SignalEndpoint:
    def __init__(self, router: Router, store: Store, keyring: Keyring) -> None:
        self._router = router
        self._store = store
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Request(scope, receive))
        except Error as error:
            response = _refusal(error)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        if request.method != "POST":  # Mail scanners and chat previews fetch every link they see.
            refusal = json_refusal(Unimplemented("a signal URL takes only POST"), 405)
            refusal.headers["allow"] = "POST"
            return refusal
        token = request.scope["path"].removeprefix(PATH)
        if not (subject := subject_of(self._keyring, token)):
            return json_refusal(NotFound("this is not a signal URL of this server"))
        headers = request.headers
        signal = SignalTaskRequest(id=subject.first_id, name=subject.name, is_untrusted=True)
        signal.signal_id = (
            headers.get("idempotency-key")
            or headers.get("webhook-id")
            or request.query_params.get("id", "")
        )
        signal.data_json = await read_data(request)
        call = await self._call_for(subject)  # Only now, since a sender can delay its body.
        sent = await self._router.dispatch(signal, call)
        return JSONResponse({"isRepeat": sent.is_repeat})

    async def _call_for(self, subject: Subject) -> Call:
        """It counts as a call by the key that got the URL, so limits and revocation apply."""
        if not (body := await self._store.peek(_latest, subject.first_id)):
            raise NotFound(f"task {subject.first_id} has been deleted")
        record = TaskRecord.FromString(body)
        if record.signal_url_nonces.get(subject.name, "") != subject.nonce:
            raise NotFound("this URL has been withdrawn")
        task = record.task
        await self._keyring.identify_id(task.caller_id)
        if subject.overseer_id:
            await self._keyring.require_current(subject.overseer_id)
            identity = replace(await self._keyring.identify_id(subject.overseer_id), name=ACTOR)
        else:
            grants, spaces = Patterns([f"task:{task.agent}"]), Patterns([task.space])
            identity = Identity(task.caller_id, ACTOR, grants, spaces)
        return Call(SIGNAL_TASK, task.space, identity=identity)


def _latest(connection: Connection, first_id: str) -> bytes | None:
    return records.load(connection, restart_chains.latest_id(connection, first_id) or first_id)


def _refusal(error: Error) -> Response:
    """Only 429 and 5xx invite a retry. An outsider learns nothing of the task, key or disk."""
    if isinstance(error, NotFound | FailedPrecondition | Unauthenticated | PermissionDenied):
        return json_refusal(FailedPrecondition("this URL takes no more signals"), 410)
    if isinstance(error, ResourceExhausted):
        if (seconds := retry_seconds_of(error)) is None:
            return json_refusal(error, 413)
        error = ResourceExhausted.for_now("there is no room for this signal yet", seconds)
    return json_refusal(error, 415 if isinstance(error, UnsupportedBody) else None)
