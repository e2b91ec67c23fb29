from hailwire.rpc.authority import Identity
from hailwire.sdk.mesh import Mesh
from hailwire.v1.key_pb2 import IssuePassRequest, Pass


async def identity_of(mesh: Mesh) -> Identity:
    """Who the mesh acts as. Raises if its key is no good, or may not use its space.

    It only decides what to offer: the server checks each call, so the signature goes unread.
    """
    issued = await mesh.send("KeyService/IssuePass", IssuePassRequest())
    body = Pass.FromString(issued.signed_pass.body)
    identity = Identity.of(body.key, body.bounds)
    identity.choose_space(mesh.space_name)
    return identity
