"""worker-vllm's settings that are not Prong's own: renamed, refused or ignored."""

import logging
from collections.abc import Mapping

from prong.engine.errors import StartupError

logger = logging.getLogger(__name__)

# Prong's name for each, which wins where both are set.
RENAMED = {
    "REVISION": "MODEL_REVISION",
    "TOKENIZER": "TOKENIZER_NAME",
    "CHAT_TEMPLATE": "CUSTOM_CHAT_TEMPLATE",
    "SERVED_MODEL_NAME": "OPENAI_SERVED_MODEL_NAME_OVERRIDE",
    "VLLM_API_KEY": "API_KEY",
}

_OFF = ("false", "0", "no", "off", "[]", "{}")
_ONE_GPU = "Prong runs a model on one GPU"
_NO_LORA = "Prong has no LoRA, so merge the adapter into the model"
_OWN_CONFIG = "Prong reads only the model's own config.json, so edit a copy of the model"
_OWN_DEFAULTS = "Prong takes defaults only from the model's generation_config.json"
_NO_VLLM = "Prong cannot read vLLM's own options, so give each as a variable"
_NO_PLUGINS = "Prong cannot load vLLM's plugins"
_ONLY_TEXT = "Prong only generates text, and has no pooling or embeddings"
_ONE_ROLE = "replies always have the role assistant"

# Ignoring one of these would change results. Each has why, and the values that change nothing.
REFUSED: dict[str, tuple[str, tuple[str, ...]]] = {
    "TENSOR_PARALLEL_SIZE": (_ONE_GPU, ("1", "0")),
    "PIPELINE_PARALLEL_SIZE": (_ONE_GPU, ("1", "0")),
    "DATA_PARALLEL_SIZE": (_ONE_GPU, ("1", "0")),
    "ENABLE_LORA": (_NO_LORA, _OFF),
    "LORA_MODULES": (_NO_LORA, _OFF),
    "RUNNER": (_ONLY_TEXT, ("generate",)),
    "TASK": (_ONLY_TEXT, ("generate",)),
    "CONVERT": (_ONLY_TEXT, ()),
    "HF_OVERRIDES": (_OWN_CONFIG, _OFF),
    "HF_CONFIG_PATH": (_OWN_CONFIG, ()),
    "ROPE_SCALING": (_OWN_CONFIG, _OFF),
    "ROPE_THETA": (_OWN_CONFIG, _OFF),
    "GENERATION_CONFIG": (_OWN_DEFAULTS, ()),
    "OVERRIDE_GENERATION_CONFIG": (_OWN_DEFAULTS, _OFF),
    "DEFAULT_CHAT_TEMPLATE_KWARGS": ("send chat_template_kwargs with each call instead", _OFF),
    "LOAD_FORMAT": (
        "Prong loads only safetensors",
        ("safetensors", "hf", "fastsafetensors", "runai_streamer", "mistral", "pt", "npcache"),
    ),
    "SKIP_TOKENIZER_INIT": ("Prong always loads the tokenizer", _OFF),
    "LOGPROBS_MODE": ("logprobs are always the model's own", ("raw_logprobs",)),
    "RETURN_TOKENS_AS_TOKEN_IDS": ("send return_token_ids with each call instead", _OFF),
    "ENABLE_FORCE_INCLUDE_USAGE": ("send stream_options.include_usage instead", _OFF),
    "EXCLUDE_TOOLS_WHEN_TOOL_CHOICE_NONE": ("leave the tools out of such calls instead", _OFF),
    "RAW_OPENAI_OUTPUT": ("OpenAI streams are always SSE text", ("1", "true", "yes", "on")),
    "OPENAI_RESPONSE_ROLE": (_ONE_ROLE, ("assistant",)),
    "RESPONSE_ROLE": (_ONE_ROLE, ("assistant",)),
    "TOOL_PARSER_PLUGIN": (_NO_PLUGINS, ()),
    "MIDDLEWARE": (_NO_PLUGINS, _OFF),
    "VLLM_EXTRA_ARGS": (_NO_VLLM, ()),
    "VLLM_CONFIG_FILE": (_NO_VLLM, ()),
}

# These tune or log parts that Prong lacks, or ask for what it always does.
_IGNORED_NAMES = """
    ASYNC_SCHEDULING ATTENTION_BACKEND BATCH_SIZE_GROWTH_FACTOR BLOCK_SIZE
    CHAT_TEMPLATE_CONTENT_FORMAT COMPILATION_CONFIG CONFIG_FORMAT CPU_OFFLOAD_GB DEFAULT_BATCH_SIZE
    DEFAULT_BATCH_SIZE_GROWTH_FACTOR DEFAULT_MIN_BATCH_SIZE DISABLE_CUSTOM_ALL_REDUCE
    DISABLE_LOGGING_REQUEST DISABLE_LOG_REQUESTS DISABLE_LOG_STATS DISABLE_SLIDING_WINDOW
    DISTRIBUTED_EXECUTOR_BACKEND ENABLE_AUTO_TOOL_CHOICE ENABLE_CHUNKED_PREFILL
    ENABLE_EXPERT_PARALLEL ENABLE_LOG_OUTPUTS ENABLE_LOG_REQUESTS ENABLE_PROMPT_TOKENS_DETAILS
    FULLY_SHARDED_LORAS GUIDED_DECODING_BACKEND KV_CACHE_MEMORY_BYTES LIMIT_MM_PER_PROMPT
    LOG_ERROR_STACK LONG_LORA_SCALING_FACTORS LORA_DTYPE LORA_EXTRA_VOCAB_SIZE
    MAX_CONTEXT_LEN_TO_CAPTURE MAX_CPU_LORAS MAX_LOGPROBS MAX_LOG_LEN MAX_LORAS MAX_LORA_RANK
    MAX_PARALLEL_LOADING_WORKERS MAX_SEQ_LEN_TO_CAPTURE MIN_BATCH_SIZE MODEL_LOADER_EXTRA_CONFIG
    NGRAM_PROMPT_LOOKUP_MAX NGRAM_PROMPT_LOOKUP_MIN NUM_GPU_BLOCKS_OVERRIDE NUM_LOOKAHEAD_SLOTS
    NUM_SPECULATIVE_TOKENS PREEMPTION_CHECK_PERIOD PREEMPTION_CPU_CAPACITY PREEMPTION_MODE
    QUANTIZATION_PARAM_PATH RAY_WORKERS_USE_NSIGHT SCHEDULER_DELAY_FACTOR SCHEDULING_POLICY SEED
    SPECULATIVE_CONFIG SPECULATIVE_DISABLE_BY_BATCH_SIZE SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE
    SPECULATIVE_MAX_MODEL_LEN SPECULATIVE_METHOD SPECULATIVE_MODEL SPEC_DECODING_ACCEPTANCE_METHOD
    STREAM_INTERVAL STRUCTURED_OUTPUTS_CONFIG SWAP_SPACE TOKENIZER_MODE TOKENIZER_POOL_EXTRA_CONFIG
    TOKENIZER_POOL_SIZE TOKENIZER_POOL_TYPE TRUST_REMOTE_CODE TRUST_REQUEST_CHAT_TEMPLATE
    TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_ALPHA TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_THRESHOLD
    USE_V2_BLOCK_MANAGER VLLM_ATTENTION_BACKEND WORKER_USE_RAY
"""
IGNORED = tuple(_IGNORED_NAMES.split())


def is_set(value: object) -> bool:
    """RunPod's forms leave these spellings in a field that was not filled in."""
    return str(value).strip().lower() not in ("", "auto", "none")


def renamed(environment: Mapping[str, str]) -> dict[str, str]:
    return {ours: environment[name] for name, ours in RENAMED.items() if name in environment}


def check(environment: Mapping[str, str]) -> None:
    """Names every refused setting at once, since each new start costs the operator minutes."""
    refusals = [
        f"{name}: {reason}; unset it"
        for name, (reason, harmless) in REFUSED.items()
        if is_set(value := environment.get(name)) and str(value).strip().lower() not in harmless
    ]
    if refusals:
        raise StartupError(". ".join(refusals))
    if ignored := [name for name in IGNORED if is_set(environment.get(name))]:
        logger.info("These worker-vllm settings have no effect here: %s", ", ".join(ignored))
