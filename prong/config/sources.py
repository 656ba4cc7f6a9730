"""Gathers the settings from their sources, and says what becomes of each name that is not one.

Only names are ever logged, since a value may be a key.
"""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_origin

from prong.config import vllm_options
from prong.config.vllm_settings import IGNORED, IGNORED_PREFIXES, REFUSED, RENAMED
from prong.engine.errors import StartupError

logger = logging.getLogger(__name__)

FILE, EXTRA_ARGS, _COMMAND = "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS", "the command line"
# By difflib's ratio: near enough for MAX_MODEL_LENGTH, and not for HF_HOME or OPENAI_API_KEY.
_LIKELY_TYPO = 0.85
# A shorter name is a letter away from too many others.
_SHORTEST_TYPO = 6
_OTHERS_PREFIXES = ("RUNPOD_", "NVIDIA_", "NV_", "CUDA_", "SSL_")
# Those of vLLM's options that begin so take no value, though some write one.
_SWITCH_PREFIXES = ("ENABLE_", "DISABLE_", "TRUST_")
_SWITCH_VALUES = ("true", "false", "1", "0")
_MEANT = {"MODEL": "MODEL_NAME", "MODEL_ID": "MODEL_NAME", "HUGGINGFACE_TOKEN": "HF_TOKEN"}


class Given(NamedTuple):
    """A setting's value, and its source unless that is the variable itself."""

    value: Any
    source: str | None = None

    @property
    def where(self) -> str:
        return f" (in {self.source})" if self.source else ""


def gather(
    environment: Mapping[str, str], arguments: Sequence[str], kinds: Mapping[str, Any]
) -> dict[str, Given]:
    """The settings that are set. `kinds` has the type of each. Raises StartupError.

    As in worker-vllm, a variable outranks the file, and the extra arguments outrank both. A
    command's own `arguments` outrank all.
    """
    variables = {name: value for name, value in environment.items() if _is_set(name, value)}
    given = _from(None, variables)
    if EXTRA_ARGS in variables:
        given |= _from(EXTRA_ARGS, vllm_options.parse_text(variables[EXTRA_ARGS], EXTRA_ARGS))
    given |= _from(_COMMAND, vllm_options.parse_words(arguments, _COMMAND))
    if file := given.get(FILE):
        _check_count(FILE, file, str)
        if _is_set(FILE, file.value):
            given = _from(FILE, vllm_options.read_file(file.value.strip(), FILE)) | given
    # To vLLM this means the token that `hf auth login` saved, which is the default.
    if "HF_TOKEN" in given and given["HF_TOKEN"].value is True:
        del given["HF_TOKEN"]
    given = {name: each for name, each in given.items() if _is_set(name, each.value)}
    _refuse(given)
    settings = {name: each for name, each in given.items() if name in kinds}
    for name, each in settings.items():
        _check_count(name, each, kinds[name])
    known = {*kinds, *RENAMED, *REFUSED, FILE, EXTRA_ARGS}
    _name_unused({name: each for name, each in given.items() if name not in known}, known)
    return settings


def _is_set(name: str, value: object) -> bool:
    """RunPod's forms leave `auto` or `None` in a field that was not filled in."""
    # Whatever word a key is, it must not leave the server open.
    is_key = RENAMED.get(name, name) == "API_KEY"
    return str(value).strip().lower() not in (("",) if is_key else ("", "auto", "none"))


def _from(source: str | None, values: Mapping[str, Any]) -> dict[str, Given]:
    renamed = {ours: values[name] for name, ours in RENAMED.items() if name in values}
    return {name: Given(value, source) for name, value in {**renamed, **values}.items()}


def _check_count(name: str, given: Given, kind: Any) -> None:
    """An option may come with no value or with several, which a variable cannot."""
    if given.value is True and kind not in (bool, bool | None):
        raise StartupError(f"{name}: needs a value{given.where}")
    if isinstance(given.value, list) and get_origin(kind) is not tuple and name != "LORA_MODULES":
        raise StartupError(f"{name}: takes one value{given.where}")


def _refuse(given: Mapping[str, Given]) -> None:
    """Names every refused setting at once, since each new start costs the operator minutes."""
    refusals = [
        f"{name}: {reason}; unset it{given[name].where}"
        for name, (reason, harmless) in REFUSED.items()
        if name in given and str(given[name].value).strip().lower() not in harmless
    ]
    if refusals:
        raise StartupError(". ".join(refusals))


def _name_unused(unused: Mapping[str, Given], known: Collection[str]) -> None:
    ignored = []
    for name, each in sorted(unused.items()):
        meant = None if name in IGNORED else _meant(name, known)
        is_vllms = name in IGNORED or (name.startswith(IGNORED_PREFIXES) and not meant)
        if each.source == _COMMAND and not is_vllms:
            hint = f"; did you mean {_option(meant)}?" if meant else ""
            raise StartupError(f"{_option(name)}: is not an option{hint}")
        if each.source in (_COMMAND, EXTRA_ARGS) and name in IGNORED:
            _check_switch(name, each)
        if meant:
            logger.warning(
                "%s%s is not a setting, and has no effect. Did you mean %s?",
                name,
                each.where,
                meant,
            )
        elif is_vllms or each.source:
            ignored.append(name)
    if ignored:
        logger.info("These worker-vllm settings have no effect here: %s", ", ".join(ignored))


def _check_switch(name: str, given: Given) -> None:
    """The words after an ignored switch, such as a model's name, must not be ignored with it."""
    if name.startswith(_SWITCH_PREFIXES) and str(given.value).lower() not in _SWITCH_VALUES:
        raise StartupError(
            f"{_option(name)}: takes no value{given.where}; a model goes before the options"
        )


def _meant(name: str, known: Collection[str]) -> str | None:
    if name in _MEANT:
        return _MEANT[name]
    if len(name) < _SHORTEST_TYPO or name.startswith(_OTHERS_PREFIXES):
        return None
    # Some put vLLM's name before its options, where it does not read them either.
    if (bare := name.removeprefix("VLLM_")) in known and bare != "PORT":
        return bare
    return next(iter(difflib.get_close_matches(name.upper(), known, 1, _LIKELY_TYPO)), None)


def _option(name: str) -> str:
    return "--" + name.lower().replace("_", "-")
