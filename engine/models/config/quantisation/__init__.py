"""How each of a model's matrices is stored, read from its config files without torch."""

from ....checkpoint.json_fields import JsonFields, read_fields
from ....errors import StartupError
from .compressed import compressed_rules
from .fields import unsupported
from .methods import awq_rules, fp8_rules, gptq_rules, mxfp4_rules
from .modelopt import OWN_FILE, modelopt_rules
from .schemes import EVERY, HEAD, PLAIN_HEAD, Quantisation, Scheme

__all__ = ["HEAD", "Quantisation", "Scheme", "read_quantisation"]

_READERS = {
    "fp8": fp8_rules,
    "fbgemm_fp8": fp8_rules,
    "awq": awq_rules,
    "gptq": gptq_rules,
    "compressed-tensors": compressed_rules,
    "mxfp4": mxfp4_rules,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), modelopt_rules),
}


def read_quantisation(config: JsonFields, wanted: str | None) -> Quantisation:
    """The checkpoint's own quantisation, or else `wanted`, the operator's choice."""
    fields = _stated(config)
    if fields.values:
        method = str(fields.values.get("quant_method", "of an unnamed kind")).lower()
        if method not in _READERS:
            raise unsupported(f"quantisation {method}")
        if rules := tuple(_READERS[method](fields)):
            return Quantisation(rules)
    if wanted == "fp8":
        return Quantisation((PLAIN_HEAD, (EVERY, Scheme("fp8_at_load", rounds_inputs=True))))
    if wanted:
        raise StartupError(
            f"QUANTIZATION is {wanted}, but this checkpoint is not quantised: "
            "use one that is, or set it to fp8, or leave it unset"
        )
    return Quantisation()


def _stated(config: JsonFields) -> JsonFields:
    """What config.json says of it. Some quantisers are known only by a file or a field."""
    values = config.section("quantization_config") or config.section("compression_config")
    older = config.path.with_name("quantize_config.json")
    if "quant_algo" in values or config.path.with_name(OWN_FILE).exists():
        return JsonFields(config.path, {"quant_method": "modelopt", **values})
    if not values and older.exists():
        return JsonFields(older, {"quant_method": "gptq", **read_fields(older).values})
    return JsonFields(config.path, values)
