import json
from uuid import uuid4

import grpc
import httpx
from a2a.client import ClientCallContext, ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a


def request(text="hi", skill=None, configuration=None, **message):
    message = {"message_id": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]} | message
    metadata = {"skill": skill} if skill else None
    return a2a.SendMessageRequest(message=message, metadata=metadata, configuration=configuration)


def texts(task):
    return {each.artifact_id: "".join(part.text for part in each.parts) for each in task.artifacts}


def fold(events):
    """The artifacts' texts and the last state, as a client of a stream sees them."""
    seen, state = {}, None
    for event in events:
        if event.HasField("task"):
            seen, state = texts(event.task), event.task.status.state
        elif event.HasField("status_update"):
            state = event.status_update.status.state
        else:
            update, name = event.artifact_update, event.artifact_update.artifact.artifact_id
            seen[name] = (seen[name] if update.append else "") + "".join(
                p.text for p in update.artifact.parts
            )
    return seen, state


class Official:
    """The official Python client, with a key."""

    async def open(self, url, key, binding="JSONRPC", streaming=False):
        config = ClientConfig(
            streaming=streaming,
            httpx_client=httpx.AsyncClient(trust_env=False, timeout=30),
            grpc_channel_factory=lambda target: grpc.aio.insecure_channel(
                target, [("grpc.enable_http_proxy", 0)]
            ),
            supported_protocol_bindings=[binding],
        )
        self._http, self._client = config.httpx_client, await create_client(url, config)
        self._context = ClientCallContext(
            service_parameters={"authorization": f"Bearer {key}"} if key else {}
        )
        return self

    async def close(self):
        await self._client.close()
        await self._http.aclose()

    def __getattr__(self, name):
        return lambda request: getattr(self._client, name)(request, context=self._context)

    async def stream(self, *arguments, **options):
        return [event async for event in self.send_message(request(*arguments, **options))]

    async def send(self, *arguments, **options):
        [event] = await self.stream(*arguments, **options)
        return event.task if event.HasField("task") else event.message


def json_rpc(method, params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
