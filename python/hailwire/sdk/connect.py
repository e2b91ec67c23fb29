from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from hailwire.bus.grpc_wire import grpc_dial
from hailwire.rpc.connection import Connection, Dial
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings, SetupError, load_settings


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    key: str | None = None,
    space: str = "",
    settings: Settings | None = None,
) -> AsyncIterator[Mesh]:
    """Connects to a server, and fails at once if it cannot.

    With no URL or key, it uses HAILWIRE_URL and HAILWIRE_KEY, or else the data folder's own. If
    the connection is lost later, the next call opens it again.
    """
    settings = load_settings(settings, url=url, key=key)
    connection = Connection(_dial_for(settings), settings.client_key())
    try:
        await connection.peer()
        yield Mesh(connection, space)
    finally:
        await connection.close()


def _dial_for(settings: Settings) -> Dial:
    url = settings.client_url()
    scheme = urlsplit(url).scheme
    if scheme not in ("grpc", "grpcs"):
        raise SetupError(f"the server's URL must start with grpc:// or grpcs://, not {scheme}://")
    return grpc_dial(url, settings.trusted_certificates())
