"""NVIDIA's ModelOpt: one algorithm for all but some modules, or one for each that it lists."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....checkpoint.json_fields import JsonFields, read_fields
from .fields import fp8_scheme, module_pattern, require
from .schemes import EVERY, PLAIN_HEAD, Scheme, SchemeRule, Subtrees

OWN_FILE = "hf_quant_config.json"
_NVFP4 = Scheme("modelopt_nvfp4", 16)
_ALGORITHMS = {
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
    "fp8": fp8_scheme([]),
    "fp8_per_channel_per_token": fp8_scheme([]),
    "fp8_pb_wo": fp8_scheme([128, 128], rounds_inputs=False),
}


def modelopt_rules(stated: JsonFields) -> Iterator[SchemeRule]:
    """`stated` is what config.json says, which ModelOpt's own file completes."""
    path = stated.path.with_name(OWN_FILE)
    own = read_fields(path) if path.exists() else JsonFields(stated.path, {})
    fields = JsonFields(own.path, {})
    for source in (own, stated):
        values = source.section("quantization") or source.values
        fields = fields.updated({name: each for name, each in values.items() if each is not None})
    # Then only the cache was calibrated.
    if not fields.has("quant_algo"):
        return
    excluded = fields.listed("exclude_modules", str) + fields.listed("ignore", str)
    # Configs name the multi-token head's layer, and mean its other matrices too.
    excluded += ["mtp"] * any(name.startswith("mtp.") for name in excluded)
    yield from _rules(excluded, None)
    if str(fields.values["quant_algo"]).lower() != "mixed_precision":
        # Early versions list no exclusions, and never quantise the head.
        yield from () if excluded else (PLAIN_HEAD,)
        yield EVERY, _scheme(fields)
        return
    layers, modules = JsonFields(fields.path, fields.section("quantized_layers")), defaultdict(list)
    if not layers.values:
        raise fields.invalid("quantized_layers", "the modules of a MIXED_PRECISION checkpoint")
    for name in layers.values:
        modules[_scheme(JsonFields(fields.path, layers.section(name)))].append(name)
    for scheme, names in modules.items():
        yield from _rules(names, scheme)


def _scheme(fields: JsonFields) -> Scheme:
    if not fields.has("quant_algo"):
        raise fields.invalid("quant_algo", "given for each of quantized_layers")
    algorithm = require(fields, "ModelOpt", "quant_algo", *_ALGORITHMS)
    for name in ("pre_quant_scale", "has_zero_point"):
        require(fields, f"ModelOpt {algorithm}", name, False)
    scheme = _ALGORITHMS[algorithm.lower()]
    if scheme.is_nvfp4:
        require(fields, f"ModelOpt {algorithm}", "group_size", scheme.group)
    return scheme


def _rules(names: Sequence[str], scheme: Scheme | None) -> Iterator[SchemeRule]:
    """For modules and all within them, each named in full, or by a glob or the end of its path."""
    whole = {name for name in names if re.fullmatch(r"model\.[\w.]*\w", name)}
    yield Subtrees(frozenset(whole)), scheme
    if others := sorted({*names} - whole):
        globs = "|".join(re.escape(name).replace(r"\*", ".*") for name in others)
        yield module_pattern(rf"(?:.*\.)?(?:{globs})(?:\.|$)"), scheme
