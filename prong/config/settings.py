"""The operator's settings: their types, their ranges and their defaults."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from prong.config.lora_modules import LoraModules
from prong.config.media_limits import MediaLimits
from prong.config.sources import gather
from prong.engine.config import DtypeName, EngineConfig
from prong.engine.errors import RequestError, StartupError
from prong.engine.models.config.description import SAMPLING_FIELDS
from prong.jobs import limits
from prong.jobs.field_types import ONE_OR_MANY, checked_json
from prong.jobs.validation import first_problem
from prong.serving import OutputFormat, Serving

logger = logging.getLogger(__name__)

LOCAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_VLLM_DTYPES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
_QUANTIZATIONS = (
    "fp8",
    "awq",
    "gptq",
    "compressed-tensors",
    "fbgemm-fp8",
    "marlin",
    "mxfp4",
    "modelopt",
    "modelopt-fp4",
    "modelopt-mixed",
    "nvfp4",
)
# The rest are the option's name in capitals.
_VARIABLES = {
    "model": "MODEL_NAME",
    "revision": "MODEL_REVISION",
    "tokenizer": "TOKENIZER_NAME",
    "chat_template": "CUSTOM_CHAT_TEMPLATE",
    "served_names": "OPENAI_SERVED_MODEL_NAME_OVERRIDE",
}
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _dtype_name(value: Any) -> Any:
    name = _lower(str(value)).removeprefix("torch.")
    return _VLLM_DTYPES.get(name, name)


def _quantization(value: Any) -> Any:
    """vLLM's names for a checkpoint's format or kernel all leave the choice to the checkpoint."""
    name = _lower(str(value)).replace("_", "-")
    if name in ("none", "auto", "false", "0", "no", "off"):
        return None
    if name.removesuffix("-marlin") not in _QUANTIZATIONS:
        raise ValueError(f"should be one of {', '.join(_QUANTIZATIONS)}")
    return name


def _comma_separated(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """vLLM's JSON list, or words separated by commas."""
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return json.loads(value) if is_json else _comma_separated(value)


def _class_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    if not all(":" in path.strip(":") for path in paths):
        raise ValueError("should list classes as module:Class, separated by commas")
    return paths


def _token_count(value: Any) -> Any:
    """vLLM's spellings: 32k is 32,000 and 32K is 32,768; 0 and -1 leave the choice to Prong."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value):
        return round(float(match[1]) * _MULTIPLES[match[2]])
    return None if value in ("0", "-1") else value


def _is_jinja(value: str) -> bool:
    return "{" in value


def _template_text(template: str) -> str:
    """As in vLLM, a value with no Jinja in it is a path."""
    if _is_jinja(template):
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except (OSError, ValueError):
        raise ValueError(
            "should be a Jinja template, or the path of a UTF-8 file with one"
        ) from None


def _header_safe(token: str) -> str:
    """An HTTP library would refuse any other token with an error that quotes it."""
    if not re.fullmatch(r"[!-~]*", token):
        raise ValueError("should be one word of ASCII characters; copy it again")
    return token


def _json_object(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"should be a JSON object, and is not valid JSON ({error})") from None
    return checked_json(value)


def _sampling_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Those that vLLM takes from a generation config, held to the ranges of a job's own."""
    from prong.jobs.sampling_fields import SamplingFields

    taken = {name: given[name] for name in SAMPLING_FIELDS if given.get(name) is not None}
    try:
        fields = SamplingFields.parse(taken)
    except RequestError as error:
        raise ValueError(f"{error.field} {error.problem}") from None
    defaults = {name: getattr(fields, name) for name in taken}
    if "max_new_tokens" in given:
        most = defaults["max_new_tokens"] = given["max_new_tokens"]
        if most is not None and not (type(most) is int and most > 0):
            raise ValueError("max_new_tokens should be an integer of at least 1")
    if rest := sorted(given.keys() - {*SAMPLING_FIELDS, "max_new_tokens"}):
        logger.warning("In OVERRIDE_GENERATION_CONFIG, these have no effect: %s", ", ".join(rest))
    return defaults


_Object = Annotated[dict[str, Any], BeforeValidator(_json_object)]
_Positive = Annotated[int, Field(ge=1)]
_Tokens = Annotated[_Positive | None, BeforeValidator(_token_count)]
_Concurrency = Annotated[_Positive, AfterValidator(lambda jobs: min(jobs, limits.MAX_QUEUE_JOBS))]
_Port = Annotated[int, Field(ge=0, le=65535)]
_Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class EngineOptions(BaseModel):
    """The types and ranges of `EngineConfig`'s fields. None leaves a field at its default there."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: Annotated[str, AfterValidator(_template_text)] | None = None
    default_chat_template_kwargs: _Object | None = None
    hf_overrides: _Object | None = None
    generation_config: Annotated[Literal["auto", "vllm"], BeforeValidator(_lower)] | None = None
    override_generation_config: Annotated[_Object, AfterValidator(_sampling_defaults)] | None = None
    hf_token: Annotated[str, AfterValidator(_header_safe)] | None = Field(None, repr=False)
    device: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(_lower)] | None = None
    dtype: Annotated[DtypeName, BeforeValidator(_dtype_name)] | None = None
    quantization: Annotated[str | None, BeforeValidator(_quantization)] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], BeforeValidator(_dtype_name)] | None = None
    max_model_len: _Tokens = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    kv_cache_tokens: _Tokens = None
    max_num_seqs: _Positive | None = None
    max_num_batched_tokens: _Tokens = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool | None = None
    speculation: bool | None = None
    speculative_config: _Object | None = None
    lora_modules: LoraModules | None = None
    max_loras: _Positive | None = None
    language_model_only: bool | None = None
    limit_mm_per_prompt: MediaLimits | None = None
    mm_processor_kwargs: _Object | None = None
    allowed_media_domains: _Words = ()
    allow_private_media: bool | None = None
    logits_processors: Annotated[
        tuple[str, ...], BeforeValidator(_comma_separated), AfterValidator(_class_paths)
    ] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _strip(cls, value: Any, info: ValidationInfo) -> Any:
        """Forms and secret files add whitespace. Only in a template does it mean anything."""
        if not isinstance(value, str) or (info.field_name == "chat_template" and _is_jinja(value)):
            return value
        return value.strip()

    def given(self) -> dict[str, Any]:
        given = self.model_dump(include=set(EngineOptions.model_fields), exclude_none=True)
        # This is how vLLM's users have long left the tower out.
        takes_no_images = given.get("limit_mm_per_prompt", {}).get("image") == 0
        return given | ({"language_model_only": True} if takes_no_images else {})


def checked_config(model: str, **options: Any) -> EngineConfig:
    """An `EngineConfig` from Python's keywords, held to the same rules as the settings."""
    unchecked = options.keys() - EngineOptions.model_fields.keys()
    config = EngineConfig(model, **{name: options[name] for name in unchecked})
    try:
        return dataclasses.replace(config, **EngineOptions(model=model, **options).given())
    except ValidationError as error:
        raise StartupError(": ".join(first_problem(error))) from None


class Settings(EngineOptions):
    """Every setting, by its variable: the engine's options, and the worker's and the server's."""

    model_config = ConfigDict(alias_generator=lambda name: _VARIABLES.get(name, name.upper()))

    base_path: Path = Path("/runpod-volume")
    download_dir: str | None = None
    max_concurrency: _Concurrency = limits.MAX_QUEUE_JOBS
    output_format: Annotated[OutputFormat, BeforeValidator(_lower)] = "native"
    served_names: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    tool_call_parser: Annotated[str, BeforeValidator(_lower)] | None = None
    reasoning_parser: Annotated[str, BeforeValidator(_lower)] | None = None
    host: str = "127.0.0.1"
    port: _Port | None = None
    port_health: _Port | None = None
    api_key: str | None = Field(None, repr=False)
    allow_no_api_key: bool = False
    allowed_origins: _Words = ()
    allowed_methods: _Words = ("*",)
    allowed_headers: _Words = ("*",)
    allow_credentials: bool = False

    @classmethod
    def read(cls, arguments: Sequence[str] = ()) -> Self:
        """Reads every source, and logs what will not do as the operator may expect.

        `arguments` are a command's options. Raises StartupError.
        """
        kinds = {str(field.alias): field.annotation for field in cls.model_fields.values()}
        given = gather(os.environ, arguments, kinds)
        try:
            settings = cls.model_validate({name: each.value for name, each in given.items()})
        except ValidationError as error:
            path, problem = first_problem(error)
            where = given[str(error.errors()[0]["loc"][0])].where
            raise StartupError(f"{path}: {problem}{where}") from None
        if settings.tool_call_parser or settings.reasoning_parser:
            # Imported here, since otherwise no start needs the formats.
            from prong.chat_formats.detection import check_parsers

            check_parsers(settings.tool_call_parser, settings.reasoning_parser)
        settings._warn_of_waste()
        return settings

    def _warn_of_waste(self) -> None:
        if self.enforce_eager and self.device != "cpu":
            logger.warning(
                "ENFORCE_EAGER=true turns CUDA graphs off, which slows every step and does not "
                "shorten the start. If it is left from worker-vllm's form, remove it"
            )
        rented, used = os.environ.get("RUNPOD_GPU_COUNT", "").strip(), int(self.device != "cpu")
        if rented.isdecimal() and int(rented) > used:
            cause = "Prong runs a model on one GPU" if used else "DEVICE is cpu"
            logger.warning(
                "%d of this worker's %s GPUs would sit idle, since %s",
                int(rented) - used, rented, cause,
            )  # fmt: skip

    def serving(self) -> Serving:
        names = (*self.served_names, self.model or LOCAL_MODEL)
        return Serving(names, self.output_format, self.tool_call_parser, self.reasoning_parser)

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
            download_dir=self.download_dir
            or (str(cache) if has_volume and not has_own_cache else None),
        )
