"""The table `[scripts]`."""

import sys
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class ScriptOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    sandbox: Literal["auto", "bubblewrap", "docker", "podman", "kubernetes"] = "auto"
    image: Annotated[str, Field(pattern=r"^\w[\w./:@-]*$")] = "python:3.13-slim"
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] = "hailwire-scripts"
    concurrency: Annotated[int, Field(ge=1, le=256)] = 4
    memory_megabytes: Annotated[int, Field(ge=64, le=65_536)] = 512
    disk_megabytes: Annotated[int, Field(ge=2, le=1024)] = 64
    processes: Annotated[int, Field(ge=1, le=1024)] = 16
    output_kilobytes: Annotated[int, Field(ge=1, le=512)] = 256

    @property
    def candidates(self) -> list[str]:
        if self.sandbox != "auto":
            return [self.sandbox]
        return ["bubblewrap"] if sys.platform == "linux" else ["docker", "podman"]
