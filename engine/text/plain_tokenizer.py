"""Reads a tokenizer without transformers, where that would leave its tokenizer.json as it is.

transformers rebuilds or amends many tokenizers. So this takes only the classes and settings that
are listed here, and only if the settings agree with the file.
"""

from pathlib import Path
from typing import Any, NamedTuple

import orjson
import tokenizers

# By the class that the settings name, the families for which transformers takes that class.
_GENERIC_FAMILIES = ("llama", "mistral", "mixtral", "gpt_oss", "granite", "qwen3", "qwen3_moe")
_FAMILIES = {
    "TokenizersBackend": _GENERIC_FAMILIES,
    "PreTrainedTokenizerFast": _GENERIC_FAMILIES,
    "Qwen2Tokenizer": ("qwen2", "qwen3", "qwen3_moe", "qwen3_next"),
}
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_KNOWN_SETTINGS = {
    *_ROLES, *_TOKEN_LISTS, "tokenizer_class", "added_tokens_decoder", "chat_template",
    # These must be off.
    "add_prefix_space", "split_special_tokens",
    # These change no id, beside a tokenizer.json.
    "add_bos_token", "add_eos_token", "backend", "clean_up_tokenization_spaces", "errors",
    "is_local", "local_files_only", "model_input_names", "model_max_length", "padding_side",
}  # fmt: skip
# transformers reads these where the settings list no added tokens.
_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BPE_OPTIONS = (
    "dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback",
    "ignore_merges",
)  # fmt: skip

Settings = dict[str, Any]


class PlainTokenizer(NamedTuple):
    """All that transformers would find in the folder."""

    backend: Any
    # By role, such as "eos_token".
    special_tokens: dict[str, str]
    chat_template: str | None


def read_plain_tokenizer(folder: Path) -> PlainTokenizer | None:
    """None if only transformers can say what the tokenizer is, or what is wrong with it."""
    try:
        return _read(folder)
    except Exception:  # tokenizers raises nothing narrower.
        return None


def _read(folder: Path) -> PlainTokenizer | None:
    settings = orjson.loads((folder / "tokenizer_config.json").read_bytes())
    config = orjson.loads((folder / "config.json").read_bytes())
    template, template_file = settings.get("chat_template"), folder / "chat_template.jinja"
    if template_file.exists():
        template = template_file.read_text("utf-8")
    if not (_has_plain_settings(folder, settings, config) and isinstance(template, str | None)):
        return None
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.no_truncation()
    special_tokens = {role: settings[role] for role in _ROLES if settings.get(role) is not None}
    is_plain = (
        backend.padding is None
        and _has_the_added_tokens(backend, settings, [*special_tokens.values()])
        and (settings["tokenizer_class"] != "Qwen2Tokenizer" or _is_qwens(backend, settings))
    )
    return PlainTokenizer(backend, special_tokens, template) if is_plain else None


def _has_plain_settings(folder: Path, settings: Settings, config: Settings) -> bool:
    unread = () if "added_tokens_decoder" in settings else _OLDER_FILES
    return (
        config["model_type"] in _FAMILIES.get(settings["tokenizer_class"], ())
        and "model_name" not in config
        and settings.keys() <= _KNOWN_SETTINGS
        and not (settings.get("add_prefix_space") or settings.get("split_special_tokens"))
        and all(isinstance(settings.get(name) or [], list) for name in _TOKEN_LISTS)
        and not any((folder / name).exists() for name in (*unread, "additional_chat_templates"))
    )


def _has_the_added_tokens(backend: Any, settings: Settings, with_roles: list[str]) -> bool:
    """Whether the file has each token that the settings name, and a vocabulary besides."""
    added = {str(at): t.__getstate__() for at, t in backend.get_added_tokens_decoder().items()}
    special = [*with_roles, *(text for name in _TOKEN_LISTS for text in settings.get(name) or ())]
    wanted = (tokenizers.AddedToken(text, special=True).__getstate__() for text in special)
    return (
        settings.get("added_tokens_decoder", added) == added
        and all(token in added.values() for token in wanted)
        and backend.get_vocab_size(with_added_tokens=False) > len(added)
    )


def _is_qwens(backend: Any, settings: Settings) -> bool:
    """Whether the file has the pipeline that Qwen's class builds, and needs none of its tokens."""
    split, to_bytes = orjson.loads(backend.pre_tokenizer.__getstate__())["pretokenizers"]
    words = {"pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    return (
        settings.keys() >= {"eos_token", "pad_token", "unk_token"}
        and isinstance(backend.normalizer, tokenizers.normalizers.NFC)
        and split == {"type": "Split", **words}
        and to_bytes["type"] == "ByteLevel"
        and not (to_bytes["add_prefix_space"] or to_bytes["use_regex"])
        and isinstance(backend.model, tokenizers.models.BPE)
        and not any(getattr(backend.model, option) for option in _BPE_OPTIONS)
        and isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
    )
