"""compressed-tensors: groups of modules, each with a format of its own."""

import re
from collections.abc import Iterator

from ....checkpoint.json_fields import JsonFields
from .fields import fp8_scheme, group_size, module_pattern, require, unsupported
from .schemes import HEAD, Quantisation, Scheme, SchemeRule


def _int4(weights: JsonFields, method: str, has_inputs: bool) -> Scheme:
    require(weights, method, "type", "int")
    require(weights, method, "num_bits", 4)
    require(weights, method, "strategy", "group", "channel")
    if has_inputs:
        raise unsupported(f"{method} with quantised activations")
    size = group_size(weights.values.get("group_size"), 32)
    reordered = bool(size) and weights.values.get("actorder") in ("group", "dynamic", True)
    has_zeros = not weights.flag("symmetric", True)
    return Scheme("pack-quantized", size, reordered=reordered, has_zeros=has_zeros)


def _fp8(weights: JsonFields, method: str, has_inputs: bool) -> Scheme:
    require(weights, method, "type", "float")
    require(weights, method, "num_bits", 8)
    require(weights, method, "symmetric", True)
    require(weights, method, "strategy", "tensor", "channel", "block")
    return fp8_scheme(weights.listed("block_structure", int), has_inputs)


def _nvfp4(weights: JsonFields, method: str, has_inputs: bool) -> Scheme:
    """Inputs keep their 16 bits, whatever the checkpoint allows."""
    require(weights, method, "type", "float")
    require(weights, method, "num_bits", 4)
    require(weights, method, "symmetric", True)
    require(weights, method, "strategy", "tensor_group")
    require(weights, method, "actorder", False, "weight", "static")
    return Scheme("nvfp4-pack-quantized", require(weights, method, "group_size", 16))


_FORMATS = {
    "pack-quantized": _int4,
    "float-quantized": _fp8,
    "naive-quantized": _fp8,
    "nvfp4-pack-quantized": _nvfp4,
}


def _scheme(group: JsonFields) -> Scheme:
    form = require(group, "compressed-tensors", "format", *_FORMATS).lower()
    weights = JsonFields(group.path, group.section("weights"))
    has_inputs = bool(group.section("input_activations"))
    return _FORMATS[form](weights, f"compressed-tensors {form}", has_inputs)


def compressed_rules(fields: JsonFields) -> Iterator[SchemeRule]:
    def pattern(target: str) -> re.Pattern[str]:
        classes = {"Linear": "(?!.*embed_tokens$)", "Embedding": ".*embed_tokens$"}
        exact = classes.get(target, re.escape(target) + "$")
        return module_pattern(target[3:] if target.startswith("re:") else exact)

    if fields.section("transform_config"):
        raise unsupported("compressed-tensors with transform_config")
    sparsity = JsonFields(fields.path, fields.section("sparsity_config"))
    require(sparsity, "sparse compressed-tensors", "format", "dense")
    groups = JsonFields(fields.path, fields.section("config_groups"))
    targets: dict[str, Scheme] = {}
    for name in groups.values:
        group = JsonFields(fields.path, groups.section(name))
        group = group.updated({"format": group.values.get("format") or fields.values.get("format")})
        targets |= dict.fromkeys(group.listed("targets", str), _scheme(group))
    rules: list[SchemeRule] = [(pattern(target), None) for target in fields.listed("ignore", str)]
    # A module's own name outranks a pattern, and a pattern outranks a class.
    for target in sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"))):
        rules.append((pattern(target), targets[target]))
    if Quantisation(tuple(rules)).scheme("model.embed_tokens"):
        raise unsupported("compressed-tensors with a quantised embedding")
    if (head := Quantisation(tuple(rules)).scheme(HEAD)) and head.reordered:
        raise unsupported("compressed-tensors with actorder group for lm_head")
    yield from rules
