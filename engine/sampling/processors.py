"""The operator's own logits processors, with transformers' call signature.

They run on the host. On a GPU, a bad index would be a device-side assert, which ends every job.
"""

import copy
import importlib
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import RequestError, StartupError
from ..plan import Hook
from ..request import ProcessorCall

log = logging.getLogger(__name__)

_FIELD = "logits_processors"
RETURNED_NAN = (_FIELD, "a processor returned NaN; to rule a token out, it should return -inf")
# Far above any logit, and small enough to be multiplied by any temperature's inverse.
_LARGEST_SCORE = 1e15


class Processors:
    """The logits processor classes that jobs may name, imported from their module:Class paths."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._take_device: set[str] = set()
        self._classes: dict[str, Callable[..., Any]] = {}
        for path in paths:
            module, _, name = path.partition(":")
            if name in self._classes:
                raise StartupError(f"LOGITS_PROCESSORS lists two classes named {name}: keep one")
            try:
                self._classes[name] = getattr(importlib.import_module(module), name)
                if "device" in inspect.signature(self._classes[name]).parameters:
                    self._take_device.add(name)
            except Exception as error:
                raise StartupError(
                    f"LOGITS_PROCESSORS: cannot load {path!r} as module:Class ({error})"
                ) from error

    def hook_factory(self, calls: Sequence[ProcessorCall]) -> Callable[[], Hook]:
        """What makes a choice's hook. Each has its own instances, so a processor may keep state."""
        for call in calls:
            if call.name not in self._classes:
                offered = ", ".join(self._classes) or "none: the operator sets LOGITS_PROCESSORS"
                raise RequestError(
                    _FIELD, f"unknown name {call.name[:64]!r}; this worker has {offered}"
                )

        def make_hook() -> Hook:
            return partial(_apply, [(call.name, self._build(call)) for call in calls])

        # Bad kwargs are refused before the job is queued.
        make_hook()
        return make_hook

    def _build(self, call: ProcessorCall) -> Any:
        # Copied, since a processor may keep its state in them.
        kwargs = copy.deepcopy(dict(call.kwargs))
        if call.name in self._take_device:
            kwargs["device"] = "cpu"
        try:
            return self._classes[call.name](**kwargs)
        except Exception as error:
            raise RequestError(
                _FIELD, f"{call.name} refused its kwargs with {type(error).__name__}"
            ) from error


def _apply(processors: list[tuple[str, Any]], tokens: list[int], scores: Tensor) -> None:
    ids = torch.from_numpy(np.array([tokens], np.int64))
    for name, processor in processors:
        try:
            changed = processor(ids, scores[None])
            if fits := isinstance(changed, Tensor) and changed.shape == (1, len(scores)):
                scores.copy_(changed.detach()[0])
        except Exception as error:
            # Its message may quote the job's text, so only its type leaves here.
            log.warning("logits processor %s raised %s", name, type(error).__name__)
            raise RequestError(_FIELD, f"{name} raised {type(error).__name__}") from error
        if not fits:
            raise RequestError(_FIELD, f"{name} must return a tensor of its scores' shape")
    scores.copy_(
        torch.where(scores < -_LARGEST_SCORE, -torch.inf, scores.clamp(max=_LARGEST_SCORE))
    )
