"""Learns what a model asks of attention, from one forward pass with no weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from .interface import MASKED, handled_by, head_logits, use_attention

aten = torch.ops.aten

# A prime that is no model's width, so that a tensor of this length runs along the tokens.
_TOKENS = 131
# The mask says what `sliding_window` does, and the others do not change attention's result.
_HARMLESS = {
    "dropout", "sliding_window", "position_ids", "use_cache", "return_dict", "output_attentions",
    "output_hidden_states", "output_router_logits", "deterministic", "is_causal",
}  # fmt: skip
_KNOWN = {
    "softcap": "attention soft-capping",
    "position_bias": "a bias on attention scores, such as ALiBi",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class UnsuitableError(Exception):
    """A reason to refuse a model. It completes "... is not supported, since it"."""


class AttentionCall(NamedTuple):
    """One call of attention."""

    heads: int
    kv_heads: int
    # Of keys or of values, whichever are wider.
    head_dim: int
    window: int


class AttentionLayout(NamedTuple):
    """What a model asks of attention, call by call."""

    layers: list[AttentionCall]
    # The name of the module that turns tokens into hidden states.
    body: str
    vocab_size: int


class _WithoutValues(TorchDispatchMode):
    """A mode in which code that reads a meta tensor, as a router of experts does, finds zeros."""

    counts_tokens = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], Tensor) and first.is_meta:
            if op is aten._local_scalar_dense.default:
                return torch.zeros((), dtype=first.dtype).item()
            if op is aten.nonzero.default:
                return first.new_empty((0, first.ndim), dtype=torch.int64)
            if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(first.shape, dtype=kwargs.get("dtype", first.dtype))
        result = op(*args, **kwargs)
        self.counts_tokens |= op.overloadpacket is aten.arange and len(result) == _TOKENS
        return result


class _Recorder:
    """Stands in for attention and masks, and notes or refuses each call."""

    def __init__(self) -> None:
        self.layers: list[AttentionCall] = []
        self._masks: list[tuple[Tensor, int | None]] = []

    def mask(
        self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
    ) -> Tensor:
        """Notes a mask's window. An odd mask is not refused yet, since no layer may use it."""
        window = local_size or 0
        keys = torch.arange(2 * window + 8)
        queries, first = keys[[0, window + 3, -1], None], torch.tensor(0)
        plain = (keys <= queries) & (queries - keys < (window or len(keys)))
        seen = mask_function(first, first, queries, keys)
        is_plain = not seen.is_meta and bool((seen == plain).all())
        mask = torch.empty(1, 1, _TOKENS, _TOKENS, device="meta")
        self._masks.append((mask, window if is_plain else None))
        return mask

    def attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        for name in sorted(options.keys() - _HARMLESS):
            if options[name] is not None:
                raise UnsuitableError(f"uses {_KNOWN.get(name, f'the attention option {name}')}")
        windows = [window for mask, window in self._masks if mask is attention_mask]
        if not windows or attention_mask is None or attention_mask._version:
            raise UnsuitableError("builds an attention mask or bias of its own")
        if windows[0] is None:
            raise UnsuitableError("has attention that is neither causal nor a causal window")
        if any((each.shape[0], each.shape[2]) != (1, _TOKENS) for each in (query, key, value)):
            raise UnsuitableError("attends to something other than its tokens")
        heads, head_dim = query.shape[1], max(key.shape[3], value.shape[3])
        self.layers.append(AttentionCall(heads, key.shape[1], head_dim, windows[0]))
        return query.new_empty(1, _TOKENS, heads, value.shape[3])


@torch.no_grad()
def probe(model: PreTrainedModel) -> AttentionLayout:
    """Finds a meta model's layout, which spoils the model. Raises UnsuitableError."""
    use_attention(model, MASKED)
    outputs: dict[str, Any] = {}
    for name, module in model.named_modules():
        if name and isinstance(module, PreTrainedModel):
            module.register_forward_hook(lambda *call, name=name: outputs.update({name: call[2]}))
    ids, positions, ones = torch.empty(3, 1, _TOKENS, dtype=torch.int64, device="meta")
    recorder, mode = _Recorder(), _WithoutValues()
    with handled_by(recorder), mode:
        # With a padding mask, transformers does not look for packed sequences in the positions.
        model(input_ids=ids, position_ids=positions, attention_mask=ones, use_cache=False)
    if not recorder.layers or not outputs:
        raise UnsuitableError("does not use transformers' attention interface")
    if mode.counts_tokens:
        raise UnsuitableError("counts positions itself, whatever position_ids says")
    # The outermost part is the last to end.
    body, output = outputs.popitem()
    logits = head_logits(model, model.get_submodule(body), output, ids)
    if logits.ndim != 2 or logits.shape[1] > len(model.get_input_embeddings().weight):
        raise UnsuitableError("does not predict the tokens that it reads")
    return AttentionLayout(recorder.layers, body, logits.shape[1])
