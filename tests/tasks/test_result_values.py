"""A step's value comes back exactly, or is refused."""

import collections
import dataclasses
import datetime
import io
import json
import pathlib
import threading
import types
import zoneinfo
from decimal import Decimal
from typing import Any

import pydantic
import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto
from google.protobuf.struct_pb2 import Value
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import SecretBytes, SecretStr

from hailwire.sdk.tasks.results import Unrestorable, restore
from hailwire.v1.journal_pb2 import JournalEntry, Payload
from tests.support import step_values as v
from tests.support.step_values import assert_restored, stored, unhinted

TEXT = st.text(st.characters() | st.sampled_from('\ud800\udc00"\\\n'), max_size=6)
OFFSETS = st.timedeltas(datetime.timedelta(hours=-23), datetime.timedelta(hours=23))
ZONES = st.one_of(
    st.none(),
    st.just(datetime.UTC),
    st.timezones(),
    st.builds(datetime.timezone, OFFSETS),
    st.builds(datetime.timezone, OFFSETS, st.just("Ship")),
)
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    TEXT,
    st.binary(max_size=6),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.times(timezones=ZONES),
    st.datetimes(timezones=ZONES),
    st.ip_addresses(),
    st.sampled_from([*v.Colour, *v.Size, *v.Level, v.Access(0), v.Access(3)]),
    st.builds(v.Text, TEXT),
)
LEAVES = st.one_of(
    HASHABLE,
    st.builds(bytearray, st.binary(max_size=6)),
    st.builds(SecretStr, TEXT),
    st.builds(SecretBytes, st.binary(max_size=6)),
    st.builds(v.Checked, st.text(max_size=6)),
    st.builds(Payload, json=st.text(max_size=6), worker_data=st.binary(max_size=6)),
    st.builds(Value, number_value=st.floats()),
    st.sets(HASHABLE, max_size=3),
    st.frozensets(HASHABLE, max_size=3),
    st.builds(collections.Counter, st.lists(HASHABLE, max_size=3)),
)


def containing(inner):
    lists = st.lists(inner, max_size=3)
    keys = st.sampled_from([TEXT, st.integers(), HASHABLE, st.tuples(HASHABLE)])
    dicts = keys.flatmap(lambda key: st.dictionaries(key, inner, max_size=3))
    given_fields = {
        "accountHolder": inner,
        "hidden": inner,
        "cents": st.integers(),
        "label": st.text(max_size=3),
        "token": st.text(max_size=3),
        "an_extra": inner,
    }
    accounts = st.fixed_dictionaries({}, optional=given_fields).map(v.Account.model_validate)
    return st.one_of(
        lists,
        dicts,
        *(lists.map(kind) for kind in (tuple, v.Rows, collections.deque)),
        *(dicts.map(kind) for kind in (collections.OrderedDict, v.Table)),
        *(st.builds(kind, reference=inner) for kind in (v.Accepted, v.Declined, v.Refunded)),
        *(inner.map(kind) for kind in (v.Frozen, v.Pair)),
        inner.map(v.Root),
        lists.map(lambda items: v.Page[Any](items=items)),
        inner.map(lambda each: types.SimpleNamespace(content=each)),
        st.builds(collections.deque, lists, st.integers(0, 4)),
        st.builds(collections.defaultdict, st.sampled_from([None, list, int]), dicts),
        st.builds(v.Invoice, content=inner, total=st.integers()),
        st.builds(v.Account.noted, accounts, inner),
    )


def either() -> v.Accepted | v.Declined:
    pass


def mistaken() -> list[v.Invoice]:
    pass


@pytest.mark.slow
@settings(
    derandomize=True, max_examples=1000, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.recursive(LEAVES, containing, max_leaves=8), st.sampled_from([unhinted, either, mistaken])
)
def test_any_value_comes_back_with_all_that_it_carries(value, function):
    assert_restored(value, function)


def with_unknown_field():
    return Payload.FromString(JournalEntry(actor="ada").SerializeToString())


def cases():

    paris = zoneinfo.ZoneInfo("Europe/Paris")
    return {
        "the second member of a union": v.Declined(reference="r"),
        "a subclass of the hinted class": v.Refunded(reference="r"),
        "a secret": SecretStr("hunter2"),
        "floats": [float("inf"), float("-inf"), float("nan"), -0.0, 1.0, 1, True],
        "a huge int": -(10**5000),
        "a surrogate pair that is two characters": "\ud83d" + "\ude00",
        "keys that collide in JSON": {1: "a", "1": "b", None: "c"},
        "digits": [Decimal("1.500"), Decimal("1E+3"), Decimal("NaN")],
        "the second 02:30": datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=paris),
        "a parsed zone": pydantic.TypeAdapter(datetime.datetime).validate_python(
            "2026-01-01T00:00:00+02:00"
        ),
        "paths": [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/x")],
        "a URL": pydantic.HttpUrl("https://example.com/a?b=c"),
        "a range": range(1, 9, 2),
        "a generic model": [v.Page[int](items=[1]), v.Page[list[int]](items=[[1]])],
        "a model that was never validated": v.Account.model_construct(cents="many"),
        "a nested message": DescriptorProto.ReservedRange(start=1),
        "a message with an unknown field": with_unknown_field(),
    }


@pytest.mark.parametrize("name", cases())
@pytest.mark.parametrize("function", [unhinted, either])
def test_a_value_that_json_would_change_comes_back(name, function):
    assert_restored(cases()[name], function)


@pytest.mark.slow
def test_values_of_numpy_and_dateutil_come_back():
    import numpy
    from dateutil import tz

    assert_restored([numpy.float64(0.1), numpy.float32(0.1), numpy.int8(3), numpy.bool_(True)])
    assert_restored(numpy.arange(6, dtype="float32").reshape(2, 3))
    assert_restored(datetime.datetime(2026, 1, 1, tzinfo=tz.tzutc()))


def test_people_read_plain_json_without_secrets():
    account = v.Account(accountHolder="Ada", hidden="pin 1234", token="hunter2").noted("naïve")

    for value in (account, [account, object()], [account, iter([])]):
        payload = stored(value).payload
        assert not any(word in payload.json for word in ("hunter2", "1234", "naïve"))
        assert "naïve".encode() in payload.worker_data  # Forgetting searches the bytes.
    assert json.loads(stored(account).payload.json) == account.model_dump(
        mode="json", by_alias=True
    )


@pytest.mark.parametrize(
    ("value", "most_bytes"),
    [
        ("x" * 10**6, 9),
        ({"rows": [{"n": n, "text": "é"} for n in range(1000)]}, 9),
        (v.Account(accountHolder="x" * 10**6), 600),
        ([v.Frozen((n, datetime.date(2026, 1, 1), "text")) for n in range(1000)], 600),
        (dict.fromkeys(range(1000), "text"), 100),
        (Payload(json="x" * 10**6), 200),
        (b"x" * 10**6, 100),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_large_value_is_not_stored_twice(value, most_bytes):
    assert 0 < len(stored(value).payload.worker_data) <= most_bytes


class Client:
    def __init__(self):
        self.address = "here"


class Zone(datetime.tzinfo):
    def utcoffset(self, when):
        return datetime.timedelta()


class Unreadable(pydantic.BaseModel):
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


def cycle():
    rows = [[] for _ in range(30)]
    for row in rows:
        row += rows
    return rows


def nested(depth):
    value = ()
    for _ in range(depth):
        value = (value,)
    return value


def local_value():
    return dataclasses.make_dataclass("Local", ["x"])(1)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: io.StringIO("text"), "StringIO is not data"),
        (lambda: (each for each in "ab"), "generator is not data"),
        (lambda: {"rows": v.Frozen(iter(int, 1))}, "iterator is not data"),
        (Client, "Client is not data"),
        (lambda: ValueError("no"), "ValueError is not data"),
        (lambda: Client, "type is not data"),
        (lambda: unhinted, "function is not data"),
        (Unreadable, "lock is not data"),
        (cycle, "list contains itself"),
        (lambda: nested(5000), "nested more than 100 deep"),
        (lambda: collections.defaultdict(lambda: 1), "defaultdict has a factory"),
        (lambda: datetime.datetime(2026, 1, 1, tzinfo=Zone()), "has a Zone as its zone"),
        (local_value, "Local of .* cannot be found"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, says):
    entry = stored(make())

    json.loads(entry.payload.json)
    with pytest.raises(Unrestorable, match=says):
        restore(entry, unhinted)


def test_a_refused_value_keeps_its_other_parts_and_its_iterators():
    rows = iter([1, 2])

    entry = stored({"receipt": "r-17", "rows": rows})

    assert json.loads(entry.payload.json) == {"receipt": "r-17", "rows": "<list_iterator>"}
    assert list(rows) == [1, 2]


def pydantic_ai_messages():
    from pydantic_ai import messages as m
    from pydantic_ai.usage import RequestUsage

    parts = [m.ThinkingPart("hm", signature="s"), m.TextPart("hi"), m.ToolCallPart("f", {"n": 1})]
    usage = RequestUsage(input_tokens=3, details={"cached": 1})
    image = m.BinaryContent(b"\xff\x00", media_type="image/png")
    return [
        m.ModelResponse(parts, usage=usage, model_name="m", provider_details={"a": (1,)}),
        m.ToolReturn(v.Declined(reference=1), content=["see", image], metadata={1: 2}),
        m.ModelRequest([m.UserPromptPart(["hi", m.ImageUrl("https://example.com/a.png")])]),
    ]


def openai_agents_messages():
    from agents import ModelResponse, Usage
    from openai.types import responses as r

    text = r.ResponseOutputText(text="hi", type="output_text", annotations=[])
    output = [
        r.ResponseOutputMessage.construct(id="m", content=[text], type="message", novel={"a": 1}),
        r.ResponseFunctionToolCall(arguments="{}", call_id="c", name="f", type="function_call"),
    ]
    usage = Usage()
    usage.add(Usage(requests=1, input_tokens=3, output_tokens=2, total_tokens=5))
    return [ModelResponse(output, usage, "r")]


def langgraph_messages():
    from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
    from langgraph.types import Command, Send

    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    result = ToolMessage("ok", tool_call_id="c", artifact=v.Pair(1))
    return [
        AIMessage("hi", tool_calls=[{"name": "f", "args": {}, "id": "c"}], usage_metadata=usage),
        AIMessageChunk("h") + AIMessageChunk("i"),
        Command(update={"messages": [result]}, goto=[Send("node", {"n": 1}), "other"]),
    ]


def adk_messages():
    from google.adk.models import LlmResponse
    from google.genai import types as t

    call = t.Part(function_call=t.FunctionCall(name="f", args={"n": 1}), thought_signature=b"\xff")
    return [
        LlmResponse(
            content=t.Content(role="model", parts=[t.Part(text="hi"), call]),
            finish_reason=t.FinishReason.STOP,
            usage_metadata=t.GenerateContentResponseUsageMetadata(total_token_count=3),
        ),
        LlmResponse(finish_reason=t.FinishReason("A_REASON_NEWER_THAN_THE_LIBRARY")),
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A_REASON_NEWER")
@pytest.mark.parametrize(
    "make", [pydantic_ai_messages, openai_agents_messages, langgraph_messages, adk_messages]
)
def test_the_messages_of_agent_frameworks_come_back(make):
    for message in make():
        assert_restored(message)
