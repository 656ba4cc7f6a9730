"""What the operator chooses, fixed for the life of an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class EngineConfig:
    """The engine's arguments. Its fields are the settings, and the keywords of `LLM`."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Changes to config.json.
    hf_overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # "vllm" leaves out the sampling defaults of generation_config.json. The overrides hold in both.
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: Mapping[str, float] = field(default_factory=dict, hash=False)
    hf_token: str | None = field(default=None, repr=False)
    # Hub caches that are searched, with no network call, before anything is downloaded.
    model_caches: tuple[str, ...] = ()
    download_dir: str | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: DtypeName = "auto"
    # "fp8" quantises a 16-bit checkpoint as it loads. Any other name says that it is quantised.
    quantization: str | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.92
    # None sizes the cache by the device's free memory.
    kv_cache_tokens: int | None = None
    # The widest beam search, with room for other jobs beside it.
    max_num_seqs: int = 1280
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    speculation: bool = True
    # vLLM's object: `method`, `model`, `revision` and `num_speculative_tokens`; and `adaptive`.
    speculative_config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Each LoRA adapter's folder or Hub id, by the name that a job gives as its `model`.
    lora_modules: Mapping[str, str] = field(default_factory=dict, hash=False)
    # How many of them the device holds at once.
    max_loras: int = 8
    # Leaves a vision tower out.
    language_model_only: bool = False
    # Its "image" is the most images in a chat.
    limit_mm_per_prompt: Mapping[str, int] = field(default_factory=dict, hash=False)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # If any are given, images are fetched only from these hosts.
    allowed_media_domains: tuple[str, ...] = ()
    # Lets an image's URL lead to an address that is not public.
    allow_private_media: bool = False
    # "module:Class" for each class that a job may name in `logits_processors`.
    logits_processors: tuple[str, ...] = ()
