"""Checks on a tool's arguments that the owner has asked for."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel

from hailwire.rpc.errors import PermissionDenied


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)


class PathPrefix(Strict):
    args: Annotated[list[str], Field(min_length=1)]
    allowed_prefixes: Annotated[list[Path], Field(min_length=1)]
    require_args: bool = False

    @field_validator("allowed_prefixes")
    @classmethod
    def _check_absolute(cls, prefixes: list[Path]) -> list[Path]:
        if not all(each.is_absolute() for each in prefixes):
            raise ValueError("each must be an absolute path")
        return prefixes

    def check(self, arguments: dict[str, Any]) -> None:
        for name in self.args:
            given = arguments.get(name)
            if given is None and not self.require_args:
                continue
            if not all(map(self._allows, given if given and isinstance(given, list) else [given])):
                inside = " or ".join(map(str, self.allowed_prefixes))
                raise PermissionDenied(
                    f"{name} must be an absolute path that stays inside {inside}, "
                    "once .. and links are followed"
                )

    def _allows(self, path: object) -> bool:
        if not isinstance(path, str) or "\0" in path or not Path(path).is_absolute():
            return False
        prefixes = [os.path.realpath(each) for each in self.allowed_prefixes]
        # Servers differ on whether `link/..` leaves the link or its target, so both must hold.
        ends = [Path(os.path.realpath(each)) for each in (path, os.path.normpath(path))]
        return all(any(map(end.is_relative_to, prefixes)) for end in ends)


class Guard(Strict):
    handler: Literal["path-prefix"]
    tools: list[str] = Field(default=[])
    options: PathPrefix

    def covers(self, tool: str) -> bool:
        return not self.tools or tool in self.tools
