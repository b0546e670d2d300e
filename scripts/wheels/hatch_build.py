"""The build hook that makes a wheel one for a platform. It runs in Hatch's own environment."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, tag=f"py3-none-{self.config['platform']}")
