"""The table `[oidc]`."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from hailwire.services.keys.keyring import MAX_ABSENCE_SECONDS
from hailwire.services.keys.oidc.rules import Rule, Texts, check_apart
from hailwire.services.keys.patterns import grant_faults
from hailwire.settings import Settings, SetupError, is_local_url, read_table, seconds_in, variables

SECRET_VARIABLE = "OIDC_CLIENT_SECRET"

Seconds = Annotated[float, BeforeValidator(seconds_in)]


class Oidc(BaseModel):
    model_config = ConfigDict(extra="forbid")

    issuer: str
    audience: Texts
    rules: list[Rule] = []
    subject_claim: Texts = ["sub"]
    name_claim: Texts = ["email", "preferred_username"]
    scopes: list[str] = []
    """What MCP and A2A clients are told to ask for."""
    client_id: str = ""
    """The console's."""
    console_scopes: list[str] = ["openid", "profile", "email"]
    session_seconds: Seconds = Field(default=0, alias="console_session", le=30 * 86_400)
    absence_seconds: Seconds = Field(
        default=MAX_ABSENCE_SECONDS, alias="pause_schedules_after", gt=0
    )
    refresh_seconds: Seconds = Field(default=300, alias="refresh_keys", ge=1, le=3600)

    @model_validator(mode="before")
    @classmethod
    def _refuse_secret(cls, table: Any) -> Any:
        if "client_secret" in table:
            raise ValueError(f"put the client secret in the variable {SECRET_VARIABLE} instead")
        return table

    @field_validator("issuer")
    @classmethod
    def _check_issuer(cls, url: str) -> str:
        if not is_protected(url) or any(each in url for each in "?#@ "):
            raise ValueError("must be the provider's https:// URL; http:// works only on loopback")
        if "/.well-known/" in url:
            raise ValueError("must end before /.well-known/")
        return url

    @field_validator("rules")
    @classmethod
    def _check_rules(cls, rules: list[Rule]) -> list[Rule]:
        check_apart(rules)
        return rules

    @property
    def discovery_url(self) -> str:
        return f"{self.issuer.rstrip('/')}/.well-known/openid-configuration"

    def check_grants(self, methods: list[str]) -> None:
        for position, rule in enumerate(self.rules):
            for field, fault in grant_faults(rule.grants, methods):
                raise SetupError(f"[oidc]: rules.{position}.{field}: {fault}")


def read_oidc(settings: Settings) -> Oidc | None:
    return read_table(Oidc, "[oidc]", settings.oidc) if settings.oidc else None


def client_secret() -> str:
    return variables().get(SECRET_VARIABLE, "").strip()


def is_protected(url: str) -> bool:
    """Whether nobody on the network can change what is fetched from it."""
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and is_local_url(url)
    return bool(parts.hostname) and (parts.scheme == "https" or is_local)
