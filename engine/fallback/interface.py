"""The places where a transformers model hands its work over: attention, masks and its head."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

# Names of attention implementations. For the second, transformers builds no mask.
MASKED, UNMASKED = "prong_masked", "prong_unmasked"

# Not every model passes keyword arguments on to its layers, so the handler cannot travel as one.
_handler: ContextVar[Any] = ContextVar("handler")


def _attention(*args: Any, **options: Any) -> tuple[Tensor, None]:
    return _handler.get().attention(*args, **options), None


AttentionInterface.register(MASKED, _attention)
AttentionInterface.register(UNMASKED, _attention)
AttentionMaskInterface.register(MASKED, lambda **options: _handler.get().mask(**options))


def use_attention(model: nn.Module, name: str) -> None:
    """Sets the attention implementation, even in layers that hold a copy of the config."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


@contextmanager
def handled_by(handler: object) -> Iterator[None]:
    """Sends the model's calls of attention and of masks to the handler's methods meanwhile."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def head_logits(model: nn.Module, body: nn.Module, output: Any, ids: Tensor) -> Tensor:
    """Runs what follows the body, such as scaling and soft-capping, on an `output` of the body."""
    body.forward = lambda *_, **__: output
    try:
        logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
    finally:
        del body.forward
    return logits[0]
