"""Tries all that a server with these settings would need, and changes none of it."""

import asyncio
import importlib
import os
import secrets
from collections.abc import Awaitable

from hailwire.bus.brokers import names
from hailwire.bus.brokers.broker import BrokerSite
from hailwire.bus.brokers.connect import connect_broker
from hailwire.rpc.errors import Error
from hailwire.search.embedders import open_embedder
from hailwire.server.installation import SERVER_KEY_FILE, load_server_keys
from hailwire.server.listeners import check_exposure
from hailwire.services.models.providers import Model, Providers
from hailwire.settings import NO_MODEL, Settings, SetupError
from hailwire.store.engine import open_engine, sqlite_file
from hailwire.store.migrate import check_database
from hailwire.toolkits.a2a.peers import load_peers
from hailwire.v1.model_pb2 import ChatMessage, ChatRequest

Finding = tuple[str, bool, str]
"""What was checked, whether it is well, and what was found or how to mend it."""

CHECKED_TOOLKITS = ("mcp", "grpc", "web", "scripts")
MODEL_SECONDS = 60


async def check_all(settings: Settings) -> list[Finding]:
    check_exposure(settings)
    load_peers(settings)
    checks = [
        _finding(
            "data folder",
            asyncio.to_thread(_folder, settings),
            "the setting `data` names the folder",
        ),
        _finding("database", asyncio.to_thread(_database, settings), "see the setting `database`"),
        _finding("broker", _broker(settings), "start it, or mend the setting `broker`"),
        _finding("embeddings", _embeddings(settings), "see the settings `embedding_*`"),
        _models(settings),
        *(
            importlib.import_module(f"hailwire.toolkits.{name}.checks").check(settings)
            for name in CHECKED_TOOLKITS
            if name in settings.toolkits
        ),
    ]
    found = await asyncio.gather(*checks)
    return [("settings", True, "valid"), *(each for some in found for each in some)]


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
        return check_database(engine)
    finally:
        engine.dispose()


async def _broker(settings: Settings) -> str:
    if not settings.broker:
        return "none; the server carries calls and events itself"
    site = BrokerSite(settings.broker, settings.broker_prefix, settings.trusted_certificates())
    broker = await connect_broker(site, names.new_address(secrets.token_hex(8)))
    await broker.close()
    return site.name


async def _embeddings(settings: Settings) -> str:
    async with open_embedder(settings) as embedder:
        if not embedder:
            return "none; memory is searched by its words"
        await embedder.embed(["hello"])
        return settings.embedding_model


async def _models(settings: Settings) -> list[Finding]:
    if not settings.has_model:
        is_begun = any(name.startswith("llm_") for name in settings.model_fields_set)
        return [("model", not is_begun, NO_MODEL)]
    async with Providers(settings, None).opened() as providers:
        return [
            each
            for model in dict.fromkeys(providers.tiers.values())
            for each in await _finding(
                f"model {model.id}", _answer(providers, model), "see the LLM_ variables"
            )
        ]


async def _answer(providers: Providers, model: Model) -> str:
    async def ignore(_: str) -> None: ...

    request = ChatRequest(messages=[ChatMessage(role="user", text="Say OK.")], max_output_tokens=16)
    model.timeout_seconds = min(model.timeout_seconds, MODEL_SECONDS)
    await (await providers.of(model)).chat(model, request, ignore)
    return "it answers"
