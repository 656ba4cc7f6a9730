"""The quantisers that have one scheme for all but some modules: FP8, AWQ, GPTQ and MXFP4."""

import re
from collections.abc import Iterator

from ....checkpoint.json_fields import JsonFields
from .fields import fp8_scheme, group_size, module_pattern, require, unsupported
from .schemes import EVERY, PLAIN_HEAD, Scheme, SchemeRule


def _skipped(fields: JsonFields) -> Iterator[SchemeRule]:
    """Rules for modules left unquantised, named by a pattern, a parent or a part of the path.
    These methods leave the head so without saying it."""
    yield PLAIN_HEAD
    for name in fields.listed("modules_to_not_convert", str) + fields.listed("ignored_layers", str):
        part = re.escape(name)
        yield module_pattern(rf"(?:{name})(?:(?<=\.)|\.|$)|.*{part}$|.*\.{part}\."), None


def fp8_rules(fields: JsonFields) -> Iterator[SchemeRule]:
    require(fields, "FP8", "fmt", "e4m3")
    yield from _skipped(fields)
    yield EVERY, fp8_scheme(fields.listed("weight_block_size", int))


def awq_rules(fields: JsonFields) -> Iterator[SchemeRule]:
    require(fields, "AWQ", "bits", 4)
    require(fields, "AWQ", "zero_point", True)
    for name in ("version", "format", "checkpoint_format"):
        require(fields, "AWQ", name, "gemm")
    if fields.values.get("backend") == "llm-awq":
        raise unsupported("AWQ with backend llm-awq")
    yield from _skipped(fields)
    yield EVERY, Scheme("awq", group_size(fields.values.get("group_size", 128), 32))


def _gptq_scheme(fields: JsonFields) -> Scheme:
    require(fields, "GPTQ", "bits", 4)
    require(fields, "GPTQ", "pack_dtype", "int32")
    for name in ("is_marlin_format", "lm_head", "rotation"):
        require(fields, "GPTQ", name, False)
    names = ("checkpoint_format", "format")
    formats = [require(fields, "GPTQ", name, "gptq", "gptq_v2").lower() for name in names]
    group = group_size(fields.values.get("group_size", 128), 32)
    reordered = bool(group) and fields.flag("desc_act")
    return Scheme("gptq_v2" if "gptq_v2" in formats else "gptq", group, reordered=reordered)


def gptq_rules(fields: JsonFields) -> Iterator[SchemeRule]:
    yield from _skipped(fields)
    if lists := fields.listed("modules_in_block_to_quantize", list):
        names = "|".join(re.escape(str(name)) for names in lists for name in names)
        yield module_pattern(rf"(?!.*(?:{names})$)"), None
    dynamic = JsonFields(fields.path, fields.section("dynamic"))
    # GPTQModel tries its exclusions first.
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
        if key.startswith("-:"):
            yield module_pattern(key[2:]), None
        else:
            changed = fields.updated(dynamic.section(key))
            yield module_pattern(key.removeprefix("+:")), _gptq_scheme(changed)
    yield EVERY, _gptq_scheme(fields)


def mxfp4_rules(fields: JsonFields) -> Iterator[SchemeRule]:
    yield from _skipped(fields)
    yield module_pattern(r".*\.experts\."), Scheme("mxfp4", 32)
