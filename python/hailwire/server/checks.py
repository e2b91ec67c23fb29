"""Tries all that a server with these settings would need, and changes none of it."""

import asyncio
import importlib
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from hailwire.bus.brokers import names
from hailwire.bus.brokers.broker import BrokerSite
from hailwire.bus.brokers.connect import connect_broker
from hailwire.cluster.links import bind_peer_port
from hailwire.rpc.auth.server_key_file import SERVER_KEY_FILE, load_server_keys
from hailwire.rpc.errors import Error
from hailwire.search.embedders import open_embedder
from hailwire.search.reranker import open_reranker
from hailwire.server.installation import check_workers
from hailwire.server.listeners import check_exposure
from hailwire.server.tls_check import check_certificate
from hailwire.server.toolkit_state import open_state
from hailwire.services.keys.oidc.provider import Provider
from hailwire.services.keys.oidc.settings import read_oidc
from hailwire.settings import (
    NO_MODEL,
    Settings,
    SetupError,
    is_loopback,
    join_address,
    split_address,
)
from hailwire.store.disk import Disk
from hailwire.store.engine import open_engine, sqlite_file
from hailwire.store.migrate import check_database
from hailwire.toolkits.a2a.peers import load_peers

Finding = tuple[str, bool | None, str]
"""What was checked, whether it is well, and what was found or how to mend it.

None means that it is not set up, and the rest works without it.
"""

CHECKED_TOOLKITS = ("mcp", "grpc", "openapi", "web", "scripts")


async def check_all(settings: Settings) -> list[Finding]:
    check_exposure(settings)
    check_workers(settings)
    load_peers(settings)
    checks = [
        _finding(
            "data folder",
            asyncio.to_thread(_folder, settings),
            "the setting `data` names the folder",
        ),
        _finding("database", asyncio.to_thread(_database, settings), "see the setting `database`"),
        _tls(settings),
        _peer(settings),
        _broker(settings),
        _sign_in(settings),
        _finding("embeddings", _embeddings(settings), "see the settings `embedding_*`"),
        _reranking(settings),
        *(check_toolkit(name, settings) for name in CHECKED_TOOLKITS if name in settings.toolkits),
    ]
    found = [each for some in await asyncio.gather(*checks) for each in some]
    # Last, because it starts the MCP servers again.
    return [("settings", True, "valid"), *found, *await _models(settings, found)]


async def check_toolkit(name: str, settings: Settings) -> list[Finding]:
    module = importlib.import_module(f"hailwire.toolkits.{name}.checks")
    check: Callable[..., Awaitable[list[Finding]]] = module.check
    if name != "mcp":
        return await check(settings)
    async with AsyncExitStack() as stack:
        try:
            state = await stack.enter_async_context(open_state(settings, name))
        except SetupError as error:
            return [*await check(settings), ("stored MCP servers and logins", None, str(error))]
        return await check(settings, state)


async def _finding(subject: str, trial: Awaitable[str], advice: str) -> list[Finding]:
    try:
        return [(subject, True, await trial)]
    except (Error, SetupError) as error:
        return [(subject, False, f"{error}; {advice}")]


def _folder(settings: Settings) -> str:
    data = settings.data
    nearest = next(each for each in (data, *data.absolute().parents) if os.path.lexists(each))
    if not (os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()):
        raise SetupError(f"{nearest} is not a folder that this user can write to")
    if settings.server_key or os.access(data / SERVER_KEY_FILE, os.R_OK):
        load_server_keys(settings)
    return str(data) if nearest == data else f"the first start will make {data}"


def _database(settings: Settings) -> str:
    engine = open_engine(settings.database, settings.data)
    try:
        if (file := sqlite_file(engine)) and not os.path.lexists(file):
            return f"the first start will make {file}"
        (disk := Disk(file, may_release=False)).measure()
        if disk.problem:
            raise SetupError(disk.problem)
        return check_database(engine)
    finally:
        engine.dispose()


async def _tls(settings: Settings) -> list[Finding]:
    if not settings.tls_cert:
        return []
    return [("TLS", *await asyncio.to_thread(check_certificate, settings))]


async def _peer(settings: Settings) -> list[Finding]:
    try:
        engine = open_engine(settings.database, settings.data)
    except SetupError:  # The database's finding says why.
        return []
    if sqlite_file(engine):
        return []
    host, port = split_address(settings.peer or settings.grpc)
    # On any port, since a running server has the one that is set.
    trial = settings.model_copy(update={"peer": join_address(host, 0)})
    try:
        listener, address = await asyncio.to_thread(bind_peer_port, trial, engine)
    except SetupError as error:
        return [("peer address", False, str(error))]
    listener.close()
    host = split_address(address)[0]
    where = join_address(host, port) if settings.peer and port else f"a free port of {host}"
    who = "servers on this machine" if is_loopback(host) else "other servers"
    return [("peer address", True, f"{who} can link to {where}")]


async def _broker(settings: Settings) -> list[Finding]:
    if not settings.broker:
        return [("broker", True, "none; the server carries calls and events itself")]
    site = BrokerSite(settings.broker, settings.broker_prefix, settings.trusted_certificates())
    try:
        broker = await connect_broker(site, names.new_address(secrets.token_hex(8)))
        try:
            await broker.check()
        finally:
            await broker.close()
    except Error as error:
        return [("broker", False, f"{error}; start it, or mend the setting `broker`")]
    found: list[Finding] = [("broker", not broker.problem, broker.problem or site.name)]
    if broker.flush_advice and not settings.broker_flushes:
        found.append(("broker's disk", None, broker.flush_advice))
    return found


async def _sign_in(settings: Settings) -> list[Finding]:
    try:
        if not (oidc := read_oidc(settings)):
            return []
        # Only a started server knows its methods, so those that the rules name pass here.
        grants = [grant for rule in oidc.rules for grant in rule.grants]
        oidc.check_grants([each for each in grants if each.startswith("method:")])
    except SetupError as error:
        return [("sign-in", False, str(error))]
    provider = Provider(oidc)
    try:
        if fault := await provider.fault():
            return [("sign-in", False, f"cannot use the provider {oidc.issuer}: {fault}")]
    finally:
        await provider.close()
    if not oidc.rules:
        return [("sign-in", None, "every token is refused until you add [[oidc.rules]]")]
    return [("sign-in", True, oidc.issuer)]


async def _embeddings(settings: Settings) -> str:
    async with open_embedder(settings, waits=True) as embedder:
        if not embedder:
            return "none; memory is searched by its words"
        await embedder.embed(["hello"])
        return settings.embedding_model


async def _reranking(settings: Settings) -> list[Finding]:
    async def trial() -> str:
        async with open_reranker(settings, waits=True) as reranker:
            assert reranker
            await reranker.rerank("hello", {0: "hello"}, {0: 1})
        return settings.reranking_model

    advice = "see the setting `reranking_model`"
    return await _finding("reranking", trial(), advice) if settings.reranking_model else []


async def _models(settings: Settings, found: list[Finding]) -> list[Finding]:
    if not settings.has_model:
        is_begun = any(name.startswith("llm_") for name in settings.model_fields_set)
        return [("model", False if is_begun else None, NO_MODEL)]
    from hailwire.server.model_checks import check_models
    from hailwire.toolkits.mcp.checks import DISABLED, SUBJECT_PREFIX
    from hailwire.toolkits.scripts.checks import SUBJECT as SANDBOX

    working = [subject for subject, is_well, text in found if is_well and text != DISABLED]
    agents = [
        each.removeprefix(SUBJECT_PREFIX) for each in working if each.startswith(SUBJECT_PREFIX)
    ]
    return [*await check_models(settings, agents + ["scripts"] * (SANDBOX in working))]
