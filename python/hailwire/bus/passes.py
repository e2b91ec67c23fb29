"""Passes: the server's short-lived word on a key, which anyone can check."""

from google.protobuf.message import DecodeError
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from hailwire.rpc.authority import Identity
from hailwire.rpc.errors import Unauthenticated
from hailwire.v1.key_pb2 import Key, Pass, SignedPass


def sign_pass(identity: Identity, server_key: SigningKey, seconds: float) -> SignedPass:
    key = Key(id=identity.key_id, name=identity.name, public_key=identity.public_key)
    key.grants.extend(identity.grants.listed)
    key.spaces.extend(identity.spaces.listed)
    body = Pass(key=key, bounds=[Key(grants=each.listed) for each in identity.grants.bounds])
    body.issue_time.GetCurrentTime()
    body.expire_time.FromNanoseconds(body.issue_time.ToNanoseconds() + round(seconds * 1e9))
    signed = server_key.sign(body.SerializeToString())
    return SignedPass(body=signed.message, signature=signed.signature)


def open_pass(signed: SignedPass, server_public_key: bytes, holder: bytes) -> Pass:
    try:
        body = Pass.FromString(VerifyKey(server_public_key).verify(signed.body, signed.signature))
    except (CryptoError, DecodeError):
        raise Unauthenticated("a direct call needs a pass from this installation") from None
    if body.key.public_key != holder:
        raise Unauthenticated("this pass belongs to another key")
    return body
