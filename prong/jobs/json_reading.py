"""Reads a caller's JSON, of any size, so that the other jobs' streams go on meanwhile."""

import asyncio
import json
import json.scanner
import re
from typing import Any

from prong.engine.errors import RequestError
from prong.jobs import limits

# json's C scanner never lets go of the GIL. It reads any text this short, and any with this many
# values, in some tens of milliseconds. A container costs as much as four.
QUICK_TEXT_BYTES = 200_000
_QUICK_VALUES = 400_000
_IDS = re.compile(r"[0-9, ]{1,2500000}+\]")


async def read_json_async(data: bytes, source: str) -> Any:
    if len(data) <= QUICK_TEXT_BYTES:
        return read_json(data, source)
    return await asyncio.to_thread(read_json, data, source)


def read_json(data: bytes, source: str) -> Any:
    """The value of a JSON text. Raises RequestError, which names `source`."""
    decoder: Any = json.JSONDecoder()
    try:
        # This reads the BOMs and the UTF-16 that Windows writes.
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        if has_many_values(text, source):
            _scan_in_python(decoder)
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(source, f"is not valid JSON: {error}") from None


def _scan_in_python(decoder: Any) -> None:
    """Between two values, other threads can then run. Lists of token ids are still read in C."""
    scan_in_c, parse_list = decoder.scan_once, decoder.parse_array

    def parse_array(place: tuple[str, int], scan: Any) -> Any:
        text, inside = place
        return scan_in_c(text, inside - 1) if _IDS.match(text, inside) else parse_list(place, scan)

    decoder.parse_array = parse_array
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]


def has_many_values(text: str, source: str) -> bool:
    """Whether a text would hold the GIL for long in C. Raises RequestError once past a limit."""
    if len(text) <= QUICK_TEXT_BYTES:
        return False
    # Imported here, so that a worker's start does not wait for numpy.
    from prong.jobs.json_outline import running_counts

    for values, containers in running_counts(text):
        if values > limits.MAX_BODY_VALUES or containers > limits.MAX_BODY_CONTAINERS:
            raise RequestError(
                source,
                f"should hold at most {limits.MAX_BODY_VALUES:,} JSON values, and at most "
                f"{limits.MAX_BODY_CONTAINERS:,} lists, objects and keys",
            )
    return values + 4 * containers > _QUICK_VALUES
