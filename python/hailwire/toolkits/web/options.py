"""The table `[web]`, with the keys that the environment adds to it."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork

from hailwire.settings import Endpoint, Secret, Settings, read_table, variables

VARIABLES = {
    "brave_api_key": "BRAVE_API_KEY",
    "searxng_url": "SEARXNG_URL",
    "github_token": "GITHUB_TOKEN",
}


class WebOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    allowed_networks: list[IPvAnyNetwork] = []
    timeout_seconds: Annotated[float, Field(gt=0, le=300)] = 20
    max_bytes: Annotated[int, Field(gt=0, le=50_000_000)] = 5_000_000
    searxng_url: Endpoint = ""
    brave_api_key: Secret = ""
    brave_url: Annotated[Endpoint, Field(min_length=1)] = "https://api.search.brave.com"
    github_url: Annotated[Endpoint, Field(min_length=1)] = "https://api.github.com"
    github_token: Secret = ""
    github_token_spaces: list[str] = []

    @property
    def search_engine(self) -> str:
        return "SearXNG" if self.searxng_url else "Brave" if self.brave_api_key else ""


def web_options(settings: Settings) -> WebOptions:
    known = variables()
    given = {name: known[variable] for name, variable in VARIABLES.items() if known.get(variable)}
    if not settings.web.get("github_token_spaces"):  # It is then some other program's.
        given.pop("github_token", None)
    return read_table(WebOptions, "web", settings.web | given)
