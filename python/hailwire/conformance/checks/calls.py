"""What holds for every service, read from its descriptor."""

import secrets
from dataclasses import replace

from google.protobuf.descriptor_pb2 import MethodOptions

from hailwire.conformance.running import EVERY_SERVICE, check, service_names
from hailwire.conformance.subject import Breach, NotApplicable, Subject, refused
from hailwire.rpc.errors import InvalidArgument, Unauthenticated, Unimplemented
from hailwire.rpc.method import Method, method_of, service_named
from hailwire.rpc.rules import rule_of
from hailwire.rpc.secrets import format_secret, parse_secret

# Only agents serve the first two, and they may leave the rules of all four to the server.
NOT_THE_SERVERS = ("EventHandlerService", "ScriptService")
AGENTS_TOO = (*NOT_THE_SERVERS, "ToolService", "ControlService")


def _unary_methods(subject: Subject) -> list[Method]:
    own = [name for name in service_names() if name not in NOT_THE_SERVERS]
    names = [subject.target.service] if subject.target.service else own
    found = (method_of(m) for name in names for m in service_named(f"hailwire.v1.{name}").methods)
    return [each for each in found if not each.streams_responses]


def _required(method: Method) -> set[str]:
    return {each.name for each in method.descriptor.input_type.fields if rule_of(each).required}


def _is_read_only(method: Method) -> bool:
    return method.descriptor.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS


@check("CALL-1", EVERY_SERVICE)
async def an_unknown_method_is_unimplemented(subject: Subject) -> None:
    known = _unary_methods(subject)[0]
    with refused(Unimplemented, "a call to NoSuchMethod"):
        await subject.ask(
            replace(known, name="NoSuchMethod", path=f"/{known.service}/NoSuchMethod")
        )


@check("CALL-3", EVERY_SERVICE)
async def a_missing_field_is_named(subject: Subject) -> None:
    if subject.target.service in AGENTS_TOO:
        raise NotApplicable("an agent may leave this to the server")
    for method in filter(_required, _unary_methods(subject)):
        with refused(InvalidArgument, f"an empty {method.name}") as caught:
            await subject.ask(method)
        if unnamed := _required(method) - caught[0].fields.keys():
            raise Breach(f"the BadRequest of an empty {method.name} lacks {min(unnamed)}")


@check("KEY-1", EVERY_SERVICE)
async def a_wrong_key_is_refused(subject: Subject) -> None:
    wrong = secrets.token_hex(16)
    if subject.target.key.startswith("hw_"):
        server_key = parse_secret(subject.target.key).server_public_key
        wrong = format_secret(secrets.token_bytes(32), server_key)
    stranger = None
    for method in (
        each for each in _unary_methods(subject) if _is_read_only(each) or _required(each)
    ):
        with refused(Unauthenticated, f"{method.name} with a wrong key"):
            stranger = stranger or await subject.client_with(wrong)
            await stranger.ask(method)
        if not stranger:  # The wire itself has refused it.
            return
