"""The operator's own logits processors, with transformers' call signature."""

import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prong.engine.device.transfer import to_device
from prong.engine.errors import RequestError, StartupError
from prong.engine.plan import Hook
from prong.engine.request import ProcessorCall

log = logging.getLogger(__name__)

_FIELD = "logits_processors"
# Far above any logit, and small enough to be multiplied by any temperature's inverse.
_LARGEST_SCORE = 1e15


class Processors:
    def __init__(self, paths: Sequence[str]) -> None:
        self._classes: dict[str, Callable[..., Any]] = {}
        for path in paths:
            module, _, name = path.partition(":")
            if name in self._classes:
                raise StartupError(f"LOGITS_PROCESSORS lists two classes named {name}: keep one")
            try:
                self._classes[name] = getattr(importlib.import_module(module), name)
            except Exception as error:
                raise StartupError(
                    f"LOGITS_PROCESSORS: cannot load {path!r} as module:Class ({error})"
                ) from error

    def hook_factory(self, calls: Sequence[ProcessorCall]) -> Callable[[], Hook]:
        """Each hook has instances of its own, so a processor may keep state about its choice."""
        for call in calls:
            if call.name not in self._classes:
                offered = ", ".join(self._classes) or "none: the operator sets LOGITS_PROCESSORS"
                raise RequestError(
                    _FIELD, f"unknown name {call.name[:64]!r}; this worker has {offered}"
                )

        def make_hook() -> Hook:
            return _Chain([(call.name, self._build(call)) for call in calls])

        make_hook()
        return make_hook

    def _build(self, call: ProcessorCall) -> Any:
        try:
            return self._classes[call.name](**call.kwargs)
        except Exception as error:
            raise RequestError(
                _FIELD, f"{call.name} refused its kwargs with {type(error).__name__}"
            ) from error


class _Chain:
    def __init__(self, processors: list[tuple[str, Any]]) -> None:
        self._processors = processors

    def __call__(self, tokens: list[int], scores: Tensor) -> None:
        ids = to_device(np.array([tokens], np.int64), scores.device)
        for name, processor in self._processors:
            try:
                changed = processor(ids, scores[None]).reshape(scores.shape)
                scores.copy_(changed)
            except Exception as error:
                # Its message may quote the job's text, so only its type leaves here.
                log.warning("logits processor %s raised %s", name, type(error).__name__)
                raise RequestError(_FIELD, f"{name} raised {type(error).__name__}") from error
        scores.copy_(
            torch.where(scores < -_LARGEST_SCORE, -torch.inf, scores.clamp(max=_LARGEST_SCORE))
        )
