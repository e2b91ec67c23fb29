from hailwire.sdk.mesh import Mesh
from hailwire.v1.model_pb2 import ChatReply, ChatRequest, ChatResponse


async def complete(mesh: Mesh, request: ChatRequest) -> ChatReply:
    """A model's whole reply."""
    last = ChatResponse()

    async def receive(response: ChatResponse) -> None:
        last.CopyFrom(response)

    await mesh.send("ModelService/Chat", request, receive)
    return last.reply
