"""Works out from the settings which model, provider, endpoint and key each tier has."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from hailwire.settings import Behaviour, Settings, SetupError, variables
from hailwire.v1.model_pb2 import TIER_BALANCED, TIER_HIGH, TIER_LOW, Tier

TIERS = {"low": TIER_LOW, "balanced": TIER_BALANCED, "high": TIER_HIGH}

ENDPOINTS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "openrouter": "https://openrouter.ai/api/v1",
    "groq": "https://api.groq.com/openai/v1",
    "cerebras": "https://api.cerebras.ai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "deepseek": "https://api.deepseek.com",
    "ollama": "http://localhost:11434/v1",
}
KEY_VARIABLES = {name: (f"{name.upper()}_API_KEY",) for name in ENDPOINTS} | {
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "azure": ("AZURE_OPENAI_API_KEY",),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
}
AZURE_DOMAINS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
OLLAMA_PORT = ":11434"


@dataclass(eq=False)
class Model:
    id: str
    provider_name: str
    endpoint: str
    api_key: str = field(repr=False)
    behaviour: Behaviour
    timeout_seconds: float
    """The longest silence."""
    not_before: float = 0
    """When its provider's Retry-After ends, on the clock of `time.monotonic`."""

    @property
    def where(self) -> str:
        """Names the provider in an error, without any secret that the URL holds."""
        return urlsplit(self.endpoint).netloc or self.provider_name

    @property
    def service(self) -> tuple[str, str]:
        """Equal for the models behind one address."""
        return self.provider_name, self.endpoint.rstrip("/")

    @property
    def is_relayed(self) -> bool:
        """Ollama passes the chats of some models on to its paid service."""
        return self.provider_name == "ollama" and self.id.lower().endswith((":cloud", "-cloud"))

    @property
    def may_be_self_hosted(self) -> bool:
        return self.provider_name in ("ollama", "compatible")


def read_tiers(settings: Settings) -> dict[Tier.ValueType, Model]:
    usual = _model(settings, settings.llm_model_id, settings.llm_provider, settings.llm_endpoint)
    usual.api_key = settings.llm_api_key or usual.api_key
    tiers = dict.fromkeys(TIERS.values(), usual)
    for name in ("low", "high"):
        model_id, provider, endpoint, key = (
            getattr(settings, f"llm_{name}_{part}")
            for part in ("model_id", "provider", "endpoint", "api_key")
        )
        if not model_id:
            if provider or endpoint or key:
                needed = f"LLM_{name.upper()}_MODEL_ID"
                raise SetupError(f"{needed} is needed beside that tier's other settings")
            continue
        is_usual_provider = provider in ("", settings.llm_provider, usual.provider_name)
        if is_usual_provider and endpoint in ("", settings.llm_endpoint):
            provider, endpoint = settings.llm_provider, settings.llm_endpoint
        model = tiers[TIERS[name]] = _model(settings, model_id, provider, endpoint)
        # The usual key never goes to another endpoint.
        model.api_key = key or (usual if model.service == usual.service else model).api_key
    return tiers


def _model(settings: Settings, model_id: str, provider: str, endpoint: str) -> Model:
    """Its key is the one in its provider's usual variable, if that may go to this endpoint."""
    may_have_key = True
    if endpoint and provider in ("", "openai"):  # "openai" may mean only its protocol.
        provider = _provider_at(endpoint)
        may_have_key = endpoint.startswith("https://") and provider != "ollama"
    known = variables()
    if provider == "azure":
        endpoint = endpoint or known.get("AZURE_OPENAI_ENDPOINT", "")
    if provider in ("azure", "compatible") and not endpoint:
        raise SetupError(f"the provider {provider} needs an endpoint; set LLM_ENDPOINT")
    keys = (known.get(name, "").strip() for name in KEY_VARIABLES.get(provider, ()))
    return Model(
        model_id,
        provider or "compatible",
        endpoint or ENDPOINTS.get(provider, ""),
        next(filter(None, keys), "") if may_have_key else "",
        _behaviour(settings, model_id),
        settings.llm_timeout_seconds,
    )


def _provider_at(endpoint: str) -> str:
    url = urlsplit(endpoint)
    if url.netloc.endswith(OLLAMA_PORT):
        return "ollama"
    if (url.hostname or "").endswith(AZURE_DOMAINS):
        return "azure"
    hosts = {urlsplit(each).netloc: name for name, each in ENDPOINTS.items()}
    return hosts.get(url.netloc.lower().removesuffix(":443"), "compatible")


def _behaviour(settings: Settings, model_id: str) -> Behaviour:
    # Gateways put the maker first, as in "openai/gpt-5".
    names = model_id.lower(), model_id.lower().rpartition("/")[2]
    fitting = [p for p in settings.models if any(n.startswith(p.lower()) for n in names)]
    merged: dict[str, Any] = {}
    for prefix in sorted(fitting, key=len):
        merged |= settings.models[prefix].model_dump(exclude_unset=True)
    return Behaviour(**merged)
