"""An encoder for text that the model is to write, rather than read."""

from typing import Any

import orjson


def verbatim_encoder(backend: Any) -> Any:
    """`backend`, but adding no leading space, normalising nothing and reading no special token."""
    from tokenizers import AddedToken, Tokenizer, models

    # The vocabulary is shared afterwards: serialising it would hold the GIL for long.
    shell = Tokenizer(models.BPE())
    shell.normalizer = backend.normalizer
    shell.pre_tokenizer = backend.pre_tokenizer
    spec = orjson.loads(shell.to_str())
    spec["normalizer"] = {
        "type": "Sequence",
        "normalizers": [
            step
            for step in _steps(spec["normalizer"], "normalizers")
            if step["type"] == "Replace" and step["pattern"] == {"String": " "}
        ],
    }
    for step in _steps(spec["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False

    encoder = Tokenizer.from_str(orjson.dumps(spec).decode())
    encoder.model = backend.model
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    encoder.add_tokens([AddedToken(t.content, normalized=False, special=t.special) for t in added])
    encoder.encode_special_tokens = True
    return encoder


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage]
