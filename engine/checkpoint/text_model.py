"""Finds the text model in a checkpoint that also holds others, such as a vision tower."""

from .json_fields import JsonFields

# What stands before the text model's names there, as transformers 5 and 4 wrote it.
_NEWER, _OLDER = "model.language_model.", "language_model."
_IDEFICS = "model.text_model."
# These speak for the whole checkpoint.
_OUTER_FIELDS = ("quantization_config", "compression_config", "eos_token_id")


def text_fields(whole: JsonFields, model_type: str) -> JsonFields:
    """The text model's config. `model_type` is its type, if its section does not say."""
    # Qwen2.5-VL's has no section: its fields are at the top.
    section = whole.section("text_config") or {**whole.values, "model_type": model_type}
    text = JsonFields(whole.path, section)
    dtypes = (each.values.get(name) for each in (text, whole) for name in ("dtype", "torch_dtype"))
    values = {"model_type": model_type, **text.values, "architectures": None}
    values |= {name: whole.values[name] for name in _OUTER_FIELDS if whole.has(name)}
    values["dtype"] = next(filter(None, dtypes), None)
    # Either may tie them. A stored head that differs is used all the same.
    if stating := [each for each in (text, whole) if each.has("tie_word_embeddings")]:
        values["tie_word_embeddings"] = any(each.flag("tie_word_embeddings") for each in stating)
    return JsonFields(whole.path, values)


def plain_name(name: str) -> str:
    """A tensor's name in a checkpoint of the text model alone."""
    for prefix in (_NEWER, _IDEFICS):
        if name.startswith(prefix):
            return "model." + name.removeprefix(prefix)
    return name.removeprefix(_OLDER)


def spellings(module: str) -> tuple[str, ...]:
    """All that a config may call a module with that plain name."""
    inner = (module.replace("model.", prefix, 1) for prefix in (_NEWER, _IDEFICS))
    return module, *inner, _OLDER + module
