"""Every setting, with its default and its checks."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from hailwire.settings.addresses import (
    BROKER_SCHEMES,
    WEBSOCKET_SCHEMES,
    host_of,
    is_local_url,
    split_address,
)
from hailwire.settings.errors import SetupError
from hailwire.settings.field_types import Dollars, Endpoint, Secret, matching, seconds_in
from hailwire.settings.files import OWNER_KEY_FILE, URL_FILE, read_text
from hailwire.settings.model_behaviour import Behaviour

PREFIX = "HAILWIRE_"
Toolkit = Literal["mcp", "grpc", "openapi", "web", "scripts", "wisps", "inbox"]
TOOLKITS: list[Toolkit] = [*get_args(Toolkit)]
DreamPass = Literal[
    "summaries", "mining", "preferences", "mistakes", "graph", "consolidation", "skill-gaps",
    "skill-merge", "skill-repair", "routing", "episodes", "recurring-topics", "thin-skills",
    "wisp-failures", "tool-sequences", "identity", "pruning", "dead-letters",
]  # fmt: skip
ProviderName = Literal[
    "", "openai", "anthropic", "gemini", "openrouter", "azure", "bedrock", "groq", "cerebras",
    "mistral", "deepseek", "ollama", "compatible", "copilot",
]  # fmt: skip
NO_MODEL = (
    "no model is set: put LLM_ENDPOINT, LLM_API_KEY and LLM_MODEL_ID in .env or the environment, "
    "and start the server again"
)


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, str_strip_whitespace=True
    )

    data: Path = Path(".hailwire")
    grpc: str = "127.0.0.1:5201"
    http: str = "127.0.0.1:5200"
    peer: str = ""
    workers: Annotated[int, Field(ge=1, le=64)] = 1
    database: str | None = Field(default=None, repr=False)
    broker: str | None = Field(default=None, repr=False)
    abandon_broker_events: bool = False
    broker_flushes: bool = False
    broker_prefix: Annotated[
        str, matching(r"[A-Za-z0-9_]{1,40}", "must be up to 40 letters, digits and _")
    ] = "hailwire"
    server_key: str = Field(default="", repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    allow_plaintext: bool = False
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    lease_seconds: Annotated[float, Field(gt=0, le=86_400)] = 15
    drain_seconds: Annotated[float, Field(ge=0, le=86_400)] = 30
    pass_seconds: Annotated[float, Field(gt=0, le=3600)] = 60
    max_queued_events: Annotated[int, Field(gt=0)] = 1_000_000
    max_queued_tasks: Annotated[int, Field(gt=0)] = 1_000_000
    task_retention: str = ""
    file_quota_gigabytes: Annotated[float, Field(gt=0, le=2**30)] = 20
    max_open_calls: Annotated[int, Field(gt=0)] = 100_000
    max_http_connections: Annotated[int, Field(gt=0)] = 10_000
    overload_seconds: Annotated[float, Field(gt=0, le=86_400)] = 30
    public_url: Endpoint = ""
    public_grpc: str = ""
    default_agent: str = ""
    public_grants: list[str] = []
    a2a_rate_limit: Annotated[float, Field(gt=0)] = 5000
    public_rate_limit: Annotated[float, Field(gt=0)] = 20
    a2a_v0_3: bool = True
    push_allowed_networks: list[str] = []
    remote_agents: dict[str, str] = {}
    agents_file: Path = Path("well-known-agents.json")
    remote_silence_seconds: Annotated[float, Field(gt=0)] = 3600
    working_memory_entries: Annotated[int, Field(gt=0, le=10_000)] = 50
    graph_hops: Annotated[int, Field(ge=1, le=5)] = 2
    graph_triples: Annotated[int, Field(ge=1, le=200)] = 15
    index_megabytes: Annotated[float, Field(gt=0)] = 256
    embedding_model: str = ""
    embedding_endpoint: Endpoint = ""
    embedding_api_key: Secret = ""
    reranking_model: str = ""
    llm_provider: ProviderName = ""
    llm_endpoint: Endpoint = ""
    llm_api_key: Secret = ""
    llm_model_id: str = ""
    llm_low_provider: ProviderName = ""
    llm_low_endpoint: Endpoint = ""
    llm_low_api_key: Secret = ""
    llm_low_model_id: str = ""
    llm_high_provider: ProviderName = ""
    llm_high_endpoint: Endpoint = ""
    llm_high_api_key: Secret = ""
    llm_high_model_id: str = ""
    llm_fallbacks: list[Literal["low", "balanced", "high"]] = []
    llm_concurrency: Annotated[int, Field(gt=0)] = 16
    llm_timeout_seconds: Annotated[float, Field(gt=0)] = 300
    llm_space_daily_tokens: Annotated[int, Field(gt=0, lt=2**63)] = 5_000_000
    llm_daily_tokens: Annotated[int, Field(gt=0, lt=2**63)] = 50_000_000
    llm_space_daily_usd: Annotated[Dollars, Field(gt=0)] | None = None
    llm_daily_usd: Annotated[Dollars, Field(gt=0)] | None = None
    llm_management_key: Secret = ""
    models: dict[str, Behaviour] = {}
    profile: Path = Path("profile")
    dream_hours: Annotated[float, Field(ge=0, le=10_000)] = 4
    dream_idle_minutes: Annotated[float, Field(gt=0, le=10_000)] = 10
    dream_disabled_passes: list[DreamPass] = []
    inbox_webhook: Annotated[Endpoint, Field(repr=False)] = ""
    inbox_allowed_networks: list[str] = []
    telegram_token: Annotated[
        str,
        Field(repr=False),
        matching(r"([0-9]+:[A-Za-z0-9_-]+)?", "must be as BotFather gave it, such as 123:ABC-def"),
    ] = ""
    telegram_endpoint: Endpoint = "https://api.telegram.org"
    toolkits: list[Toolkit] = TOOLKITS
    mcp_file: Path = Path("mcp.json")
    # Each table is checked by the part that it is for, with `read_table`.
    grpc_services: dict[str, Any] = Field(default={}, repr=False)
    oidc: dict[str, Any] = Field(default={}, repr=False)
    openapi: dict[str, Any] = Field(default={}, repr=False)
    web: dict[str, Any] = Field(default={}, repr=False)
    scripts: dict[str, Any] = {}
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    log_format: Literal["text", "json"] = "text"
    url: str | None = Field(default=None, repr=False)
    key: str | None = Field(default=None, repr=False)

    @property
    def has_model(self) -> bool:
        return bool(self.llm_model_id and (self.llm_endpoint or self.llm_provider))

    def client_url(self) -> str:
        """Where a client finds the server."""
        scheme = "grpcs" if self.tls_cert or self.tls_ca else "grpc"
        return self.url or self._from_data_folder(URL_FILE) or f"{scheme}://{self.grpc}"

    def client_key(self) -> str:
        """The key that a client presents. The owner's goes only to this folder's own server."""
        if self.key:
            return self.key
        way_out = f"set {PREFIX}KEY or pass --key"
        if self.url and not self._is_own_server(self.url):
            raise SetupError(f"no key for the server at {host_of(self.url)}: {way_out}")
        if owner_key := self._from_data_folder(OWNER_KEY_FILE):
            return owner_key
        raise SetupError(
            f"no key in {self.data / OWNER_KEY_FILE}: start `hailwire serve` here, "
            f"name its folder with --data, or {way_out}"
        )

    def trusted_certificates(self) -> str | None:
        """The authorities that a client trusts, as PEM. None means the system's."""
        pem = read_text(self.tls_ca) if self.tls_ca else None
        if pem is not None and "BEGIN CERTIFICATE" not in pem:
            raise SetupError(f"tls_ca: {self.tls_ca} is missing or holds no PEM certificate")
        return pem

    def _is_own_server(self, url: str) -> bool:
        if urlsplit(url).scheme in BROKER_SCHEMES:  # The key is never sent there, only proved.
            return True
        return is_local_url(url) or url == self._from_data_folder(URL_FILE)

    def _from_data_folder(self, name: str) -> str:
        return read_text(self.data / name).strip()

    @field_validator("grpc", "http", "peer")
    @classmethod
    def _check_address(cls, address: str, field: ValidationInfo) -> str:
        if address or field.field_name != "peer":
            split_address(address)
        return address

    @field_validator("url", "broker")
    @classmethod
    def _check_url(cls, url: str | None, field: ValidationInfo) -> str | None:
        schemes = BROKER_SCHEMES + (
            ("grpc", "grpcs", *WEBSOCKET_SCHEMES) if field.field_name == "url" else ()
        )
        try:
            parts = urlsplit(url or "")
            is_sound = parts.scheme in schemes and parts.hostname and parts.port != 0
        except ValueError:  # Its text may quote a password.
            is_sound = False
        if url is not None and not (
            is_sound and "@" not in parts.path + parts.query + parts.fragment
        ):
            raise ValueError(
                f"must be SCHEME://[USER:PASSWORD@]HOST[:PORT], where SCHEME is one of "
                f"{', '.join(schemes)}, and any / ? # @ in the password is percent-encoded"
            )
        return url

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str | None) -> str | None:
        if key is not None and not key.strip():  # As from a failed `$(hailwire keys create)`.
            raise ValueError("is empty; leave it out to use the owner's key")
        if key and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise ValueError("holds a space or a character that no key has; copy it again")
        return key

    @field_validator("task_retention", mode="before")
    @classmethod
    def _check_retention(cls, duration: object) -> object:
        if duration != "" and seconds_in(duration) < 1:  # Elsewhere 0 often means "for ever".
            raise ValueError("must be at least 1s; leave it out to keep every task")
        return duration

    @field_validator("data", mode="before")
    @classmethod
    def _check_folder(cls, folder: object) -> object:
        if isinstance(folder, str) and not folder.strip():
            raise ValueError("is empty; name a folder")
        return folder

    @field_validator("data", "tls_cert", "tls_key", "tls_ca", "profile", "mcp_file", "agents_file")
    @classmethod
    def _check_path(cls, path: Path | None) -> Path | None:
        if re.search(r"[\0-\x1f]", str(path)):  # As from "C:\new".
            raise ValueError("holds a control character; put a path with \\ in single quotes")
        return path and Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody)

    @field_validator(
        "allowed_hosts",
        "allowed_origins",
        "dream_disabled_passes",
        "inbox_allowed_networks",
        "llm_fallbacks",
        "public_grants",
        "push_allowed_networks",
        "toolkits",
        mode="before",
    )
    @classmethod
    def _split_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if re.search(r"[\"';]|^\[(?![0-9A-Fa-f]*:)", value):  # An IPv6 host has brackets.
            raise ValueError(
                "must be none, or names with commas between them, without quotes or brackets"
            )
        return [] if value == "none" else value.replace(",", " ").split()

    @field_validator("inbox_allowed_networks", "push_allowed_networks")
    @classmethod
    def _check_networks(cls, networks: list[str]) -> list[str]:
        return [str(ipaddress.ip_network(each, strict=False)) for each in networks]

    @field_validator("remote_agents", mode="before")
    @classmethod
    def _split_pairs(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return dict(pair.partition("=")[::2] for pair in value.replace(",", " ").split())

    @field_validator("models", mode="before")
    @classmethod
    def _check_dotted_names(cls, tables: object) -> object:
        for name, table in tables.items() if isinstance(tables, dict) else ():
            for rest in table if isinstance(table, dict) else ():
                if rest[:1].isdigit():  # TOML parts [models.gpt-4.1] at each dot.
                    raise ValueError(f'a name with a dot needs quotes: [models."{name}.{rest}"]')
        return tables

    @field_validator(
        "llm_provider", "llm_low_provider", "llm_high_provider", "log_format", mode="before"
    )
    @classmethod
    def _lower_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("log_level", mode="before")
    @classmethod
    def _ignore_case(cls, level: object) -> object:
        return level.upper() if isinstance(level, str) else level
