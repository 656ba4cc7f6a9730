"""The operator's settings, read once from the environment."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from prong.engine.config import DtypeName, EngineConfig
from prong.engine.errors import StartupError
from prong.validation import describe

LOCAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_VLLM_DTYPES = {"half": "float16", "float": "float32"}
# The rest are the option's name in capitals.
_VARIABLES = {
    "model": "MODEL_NAME",
    "revision": "MODEL_REVISION",
    "tokenizer": "TOKENIZER_NAME",
    "chat_template": "CUSTOM_CHAT_TEMPLATE",
}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _dtype_name(value: Any) -> Any:
    name = _lower(str(value)).removeprefix("torch.")
    return _VLLM_DTYPES.get(name, name)


def _comma_separated(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _class_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    if not all(":" in path.strip(":") for path in paths):
        raise ValueError("should list classes as module:Class, separated by commas")
    return paths


_Positive = Annotated[int, Field(ge=1)]


class EngineOptions(BaseModel):
    """The types and ranges of `EngineConfig`'s fields. None leaves a field at its default there."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    hf_token: str | None = Field(None, repr=False)
    device: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(_lower)] | None = None
    dtype: Annotated[DtypeName, BeforeValidator(_dtype_name)] | None = None
    max_model_len: _Positive | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    kv_cache_tokens: _Positive | None = None
    max_num_seqs: _Positive | None = None
    max_num_batched_tokens: _Positive | None = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool | None = None
    speculation: bool | None = None
    logits_processors: Annotated[
        tuple[str, ...], NoDecode, BeforeValidator(_comma_separated), AfterValidator(_class_paths)
    ] = ()

    @classmethod
    def read(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            raise StartupError(": ".join(describe(error))) from None

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(EngineOptions.model_fields), exclude_none=True)


def checked_config(model: str, **options: Any) -> EngineConfig:
    """An `EngineConfig` from Python's keywords, held to the same rules as the settings."""
    config = EngineConfig(model, **options)
    return dataclasses.replace(config, **EngineOptions.read(model=model, **options).given())


class Settings(EngineOptions, BaseSettings):
    model_config = SettingsConfigDict(
        alias_generator=lambda name: _VARIABLES.get(name, name.upper()), case_sensitive=True
    )

    base_path: Path = Path("/runpod-volume")
    # Jobs queue inside the engine, so this need only be more than it can run at once.
    max_concurrency: _Positive = 512

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if _lower(value) not in ("", "auto")}

    def engine_config(self, *, on_platform: bool) -> EngineConfig:
        if self.model is None and on_platform:
            raise StartupError("MODEL_NAME: is required; set it to a Hugging Face id or a folder")
        cache = self.base_path / "huggingface-cache" / "hub"
        has_volume = os.access(cache if os.path.exists(cache) else self.base_path, os.W_OK)
        has_own_cache = os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE")
        options: dict[str, Any] = {"model": LOCAL_MODEL, **self.given()}
        return EngineConfig(
            **options,
            model_caches=(str(cache),),
            download_dir=str(cache) if has_volume and not has_own_cache else None,
        )
