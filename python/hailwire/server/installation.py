"""The secrets in the data folder."""

import logging
from pathlib import Path

from nacl.signing import SigningKey

from hailwire.process import write_private
from hailwire.rpc.errors import Unauthenticated
from hailwire.services.keys.keyring import Keyring
from hailwire.settings import OWNER_KEY_FILE, SetupError

SERVER_KEY_FILE = "server.key"

log = logging.getLogger(__name__)


def server_key(data: Path) -> SigningKey:
    path = data / SERVER_KEY_FILE
    if not path.exists():
        write_private(path, bytes(SigningKey.generate()).hex() + "\n")
    try:
        return SigningKey(bytes.fromhex(path.read_text()))
    except ValueError:
        raise SetupError(
            f"{path} is damaged; restore it, or delete it and so end every key"
        ) from None


async def owner_secret(data: Path, keyring: Keyring) -> str:
    """The key in owner.key. Without a usable one, a new key takes the owner's place."""
    path = data / OWNER_KEY_FILE
    secret = path.read_text(errors="replace").strip() if path.exists() else ""
    try:
        keyring.public_key(secret)
    except Unauthenticated as error:
        if secret:
            log.warning("replacing %s: %s", path, error)
        secret = keyring.new_secret()
        write_private(path, secret + "\n")
    await keyring.install_owner(secret)
    return secret
