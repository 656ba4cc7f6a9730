"""Reads options as `vllm serve` does, from words or a YAML file, into variables' names and values.

No error here quotes what it read, which may be a key.
"""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prong.engine.errors import StartupError

# A text, several texts or an object. An option with no value is True, and its `--no-` form False.
Options = dict[str, Any]

_SHORT = {
    "-q": "quantization",
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-O": "optimization-level",
}
_NAME = r"[a-z][a-z0-9_-]*"
# The name, the keys inside its object, and a value after `=` or, as in -O3, straight after it.
_OPTION = re.compile(
    rf"(--{_NAME}|-[a-z]{{1,3}}|-O)((?:\.[\w-]+)*)(?:(?:=|(?<=^-O))(.+)|(=))?", re.DOTALL
)
# The rest are the option's name in capitals.
_VARIABLES = {"model": "MODEL_NAME", "config": "VLLM_CONFIG_FILE"}


def parse_text(text: str, source: str) -> Options:
    try:
        return parse_words(shlex.split(text), source)
    except ValueError as error:
        raise StartupError(f"{source}: cannot be split into words ({error})") from None


def parse_words(words: Sequence[str], source: str) -> Options:
    """The options in a command line. Of two with one name, the later holds."""
    groups: list[tuple[re.Match[str], list[str]]] = []
    for word in words:
        if match := _OPTION.fullmatch(word):
            groups.append((match, [match[3] or ""] if match[3] or match[4] else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise StartupError(f"{source}: should start with an option, as in --max-model-len 4096")
    options: Options = {}
    for match, values in groups:
        name = _SHORT.get(match[1], match[1].lstrip("-")).replace("_", "-")
        value: Any = values[0] if len(values) == 1 else values or True
        if value is True and name.startswith("no-"):
            name, value = name.removeprefix("no-"), False
        if keys := match[2].split(".")[1:]:
            value = _with(options.get(_variable(name)), keys, _decoded(value))
        options[_variable(name)] = value
    return options


def read_file(path: str, source: str) -> Options:
    # Imported here, so that only a start with a file waits for it.
    import yaml

    try:
        # Given bytes, it reads the BOMs and the UTF-16 that Windows writes.
        content = yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise StartupError(f"{source}: cannot read {path} ({error.strerror})") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark else ""
        raise StartupError(f"{source}: {path} is not valid YAML{place}") from None
    content = {} if content is None else content
    if not isinstance(content, dict) or not all(
        re.fullmatch(f"-*{_NAME}", str(name), re.IGNORECASE) for name in content
    ):
        raise StartupError(f"{source}: {path} should hold lines such as `dtype: half`")
    options: Options = {}
    for name, value in content.items():
        name = str(name).lstrip("-").lower().replace("_", "-")
        if isinstance(value, bool) and name.startswith("no-"):
            name, value = name.removeprefix("no-"), not value
        options[_variable(name)] = _as_written(value)
    return options


def _variable(option: str) -> str:
    return _VARIABLES.get(option, option.upper().replace("-", "_"))


def _as_written(value: Any) -> Any:
    """A YAML value as a command line would give it."""
    if isinstance(value, list):
        return _as_written(value[0]) if len(value) == 1 else [*map(_as_written, value)]
    if value is None:
        return ""
    return value if isinstance(value, bool | dict) else str(value)


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value


def _with(outer: Any, keys: Sequence[str], value: Any) -> Any:
    """The object `outer`, with `value` under that path of keys."""
    if not keys:
        return value
    outer = decoded if isinstance(decoded := _decoded(outer), dict) else {}
    return outer | {keys[0]: _with(outer.get(keys[0]), keys[1:], value)}
