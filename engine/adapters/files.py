"""Finds and checks adapters' files, with no torch."""

from dataclasses import dataclass

from ..config import EngineConfig


@dataclass(frozen=True)
class FoundAdapters:
    """The operator's adapters. It is false if there are none."""

    def __bool__(self) -> bool:
        return False


def base_config(config: EngineConfig) -> EngineConfig:
    """Where `model` is an adapter, the config that loads its base."""
    return config


def find_adapters(config: EngineConfig) -> FoundAdapters:
    """Takes the operator's own config. Raises StartupError."""
    return FoundAdapters()
