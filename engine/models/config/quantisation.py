"""How each of a model's matrices is stored, read from its config files without torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ...checkpoint.json_fields import JsonFields, read_fields
from ...checkpoint.text_model import spellings
from ...errors import StartupError

Layout = Literal["fp8", "fp8_at_load", "awq", "gptq", "gptq_v2", "pack-quantized", "mxfp4"]


@dataclass(frozen=True)
class Scheme:
    """How one quantised matrix is stored."""

    layout: Layout
    # The columns that share a scale (0 is all of them), and the rows.
    group: int = 0
    block_rows: int = 1
    # A group's columns are not consecutive.
    reordered: bool = False
    # False where the checkpoint stores no zeros, which are then 8.
    has_zeros: bool = True
    # FP8 weights meet FP8 inputs, on a GPU that can.
    rounds_inputs: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.layout in ("fp8", "fp8_at_load")


# A pattern for the start of a module's name; None leaves the module unquantised.
SchemeRule = tuple[re.Pattern[str], Scheme | None]
_EVERY = re.compile("")


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's schemes. The first rule that matches a module gives its own."""

    rules: tuple[SchemeRule, ...] = ()

    def scheme(self, module: str) -> Scheme | None:
        names = spellings(module)
        return next((each for pattern, each in self.rules if any(map(pattern.match, names))), None)

    @property
    def stages_inputs(self) -> bool:
        """Whether some matmul's inputs are rounded or reordered first, which takes scratch."""
        return any(each.rounds_inputs or each.reordered for _, each in self.rules if each)


def read_quantisation(config: JsonFields, wanted: str | None) -> Quantisation:
    """The checkpoint's own quantisation, or else `wanted`, the operator's choice."""
    values = config.section("quantization_config") or config.section("compression_config")
    fields, older = JsonFields(config.path, values), config.path.with_name("quantize_config.json")
    if not values and older.exists():
        fields = JsonFields(older, {"quant_method": "gptq", **read_fields(older).values})
    if fields.values:
        method = str(fields.values.get("quant_method", "of an unnamed kind")).lower()
        if method not in _READERS:
            raise _unsupported(f"quantisation {method}")
        return Quantisation(tuple(_READERS[method](fields)))
    if wanted == "fp8":
        return Quantisation(((_EVERY, Scheme("fp8_at_load", rounds_inputs=True)),))
    if wanted:
        raise StartupError(
            f"QUANTIZATION is {wanted}, but this checkpoint is not quantised: "
            "use one that is, or set it to fp8, or leave it unset"
        )
    return Quantisation()


def _unsupported(what: str) -> StartupError:
    return StartupError(
        f"{what} is not supported: use a checkpoint in FP8, in 4-bit AWQ, GPTQ or "
        "compressed-tensors, gpt-oss in MXFP4, or the model's unquantised version"
    )


def _require(fields: JsonFields, method: str, name: str, *allowed: Any) -> Any:
    """A field's value, which must be one of `allowed`. The first is the default."""
    value = fields.values[name] if fields.has(name) else allowed[0]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise _unsupported(f"{method} with {name} {str(value)[:60]}")
    return value


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise StartupError(f"quantization_config has a bad module pattern: {error}") from error


def _skipped(fields: JsonFields) -> Iterator[SchemeRule]:
    """Rules for modules left unquantised, named by a pattern, a parent or a part of the path."""
    for name in fields.listed("modules_to_not_convert", str) + fields.listed("ignored_layers", str):
        part = re.escape(name)
        yield _pattern(rf"(?:{name})(?:(?<=\.)|\.|$)|.*{part}$|.*\.{part}\."), None


def _group(size: Any, least: int) -> int:
    if size in (None, -1):
        return 0
    if type(size) is not int or size < least or size & (size - 1):
        raise _unsupported(f"a group size of {size}, which is not a power of two from {least} up,")
    return size


def _fp8_scheme(block: list[int], rounds_inputs: bool = True) -> Scheme:
    if block and (len(block) != 2 or block[0] < 1):
        raise _unsupported(f"FP8 in blocks of {block}")
    rows, columns = block or (1, -1)
    return Scheme("fp8", _group(columns, 128), rows, rounds_inputs=rounds_inputs)


def _fp8(fields: JsonFields) -> Iterator[SchemeRule]:
    _require(fields, "FP8", "fmt", "e4m3")
    yield from _skipped(fields)
    yield _EVERY, _fp8_scheme(fields.listed("weight_block_size", int))


def _awq(fields: JsonFields) -> Iterator[SchemeRule]:
    _require(fields, "AWQ", "bits", 4)
    _require(fields, "AWQ", "zero_point", True)
    for name in ("version", "format", "checkpoint_format"):
        _require(fields, "AWQ", name, "gemm")
    if fields.values.get("backend") == "llm-awq":
        raise _unsupported("AWQ with backend llm-awq")
    yield from _skipped(fields)
    yield _EVERY, Scheme("awq", _group(fields.values.get("group_size", 128), 32))


def _gptq_scheme(fields: JsonFields) -> Scheme:
    _require(fields, "GPTQ", "bits", 4)
    _require(fields, "GPTQ", "pack_dtype", "int32")
    for name in ("is_marlin_format", "lm_head", "rotation"):
        _require(fields, "GPTQ", name, False)
    names = ("checkpoint_format", "format")
    formats = [_require(fields, "GPTQ", name, "gptq", "gptq_v2").lower() for name in names]
    group = _group(fields.values.get("group_size", 128), 32)
    reordered = bool(group) and fields.flag("desc_act")
    return Scheme("gptq_v2" if "gptq_v2" in formats else "gptq", group, reordered=reordered)


def _gptq(fields: JsonFields) -> Iterator[SchemeRule]:
    yield from _skipped(fields)
    if lists := fields.listed("modules_in_block_to_quantize", list):
        names = "|".join(re.escape(str(name)) for names in lists for name in names)
        yield _pattern(rf"(?!.*(?:{names})$)"), None
    dynamic = JsonFields(fields.path, fields.section("dynamic"))
    # GPTQModel tries its exclusions first.
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
        if key.startswith("-:"):
            yield _pattern(key[2:]), None
        else:
            changed = fields.updated(dynamic.section(key))
            yield _pattern(key.removeprefix("+:")), _gptq_scheme(changed)
    yield _EVERY, _gptq_scheme(fields)


def _compressed_scheme(group: JsonFields) -> Scheme:
    method = "compressed-tensors"
    weights = JsonFields(group.path, group.section("weights"))
    inputs = JsonFields(group.path, group.section("input_activations"))
    form = _require(group, method, "format", "pack-quantized", "float-quantized", "naive-quantized")
    if form == "pack-quantized":
        _require(weights, f"{method} {form}", "type", "int")
        _require(weights, f"{method} {form}", "num_bits", 4)
        _require(weights, f"{method} {form}", "strategy", "group", "channel")
        if inputs.values:
            raise _unsupported(f"{method} {form} with quantised activations")
        size = _group(weights.values.get("group_size"), 32)
        reordered = bool(size) and weights.values.get("actorder") in ("group", "dynamic", True)
        has_zeros = not weights.flag("symmetric", True)
        return Scheme("pack-quantized", size, reordered=reordered, has_zeros=has_zeros)
    _require(weights, f"{method} {form}", "type", "float")
    _require(weights, f"{method} {form}", "num_bits", 8)
    _require(weights, f"{method} {form}", "symmetric", True)
    _require(weights, f"{method} {form}", "strategy", "tensor", "channel", "block")
    return _fp8_scheme(weights.listed("block_structure", int), bool(inputs.values))


def _compressed(fields: JsonFields) -> Iterator[SchemeRule]:
    def pattern(target: str) -> re.Pattern[str]:
        classes = {"Linear": "(?!.*embed_tokens$)", "Embedding": ".*embed_tokens$"}
        exact = classes.get(target, re.escape(target) + "$")
        return _pattern(target[3:] if target.startswith("re:") else exact)

    if fields.section("transform_config"):
        raise _unsupported("compressed-tensors with transform_config")
    sparsity = JsonFields(fields.path, fields.section("sparsity_config"))
    _require(sparsity, "sparse compressed-tensors", "format", "dense")
    groups = JsonFields(fields.path, fields.section("config_groups"))
    targets: dict[str, Scheme] = {}
    for name in groups.values:
        group = JsonFields(fields.path, groups.section(name))
        group = group.updated({"format": group.values.get("format") or fields.values.get("format")})
        targets |= dict.fromkeys(group.listed("targets", str), _compressed_scheme(group))
    rules: list[SchemeRule] = [(pattern(target), None) for target in fields.listed("ignore", str)]
    # A module's own name outranks a pattern, and a pattern outranks a class.
    for target in sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"))):
        rules.append((pattern(target), targets[target]))
    if Quantisation(tuple(rules)).scheme("model.embed_tokens"):
        raise _unsupported("compressed-tensors with a quantised embedding")
    if Quantisation(tuple(rules)).scheme("lm_head"):
        raise _unsupported("compressed-tensors with a quantised lm_head")
    yield from rules


def _mxfp4(fields: JsonFields) -> Iterator[SchemeRule]:
    yield from _skipped(fields)
    yield _pattern(r".*\.experts\."), Scheme("mxfp4", 32)


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
    "mxfp4": _mxfp4,
}
