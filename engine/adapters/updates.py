"""Matches an adapter's tensors to a model's projections, and refuses one that leaves any over."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint.tensors import Checkpoint, StoredTensor, copy_tensors
from ..checkpoint.text_model import plain_name
from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..models.layers.part import Builder
from ..models.network import needs_of
from ..models.weights.allocator import Projection
from .files import MERGE_IT, AdapterFiles, FoundAdapters, blamed_on

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_VISION = re.compile(
    r"(model\.)?(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\."
)
# Prong takes no audio, so these never run.
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
_KINDS = {
    r"lm_head|embed_tokens": "the embeddings or the output head",
    r"\.bias$": "a bias",
    r"\.experts\b": "a routed expert",
    r"\.(gate|router|shared_expert_gate)\b": "a router",
}


class Update(NamedTuple):
    """What an adapter adds to one module's weights: scale * b @ a."""

    title: str
    a: StoredTensor
    b: StoredTensor
    scale: float


# By module. Those of one module add up.
Updates = Mapping[str, tuple[Update, ...]]


class Matched(NamedTuple):
    """The updates to merge into the weights, and those that a job applies, by its `model`."""

    merged: Updates
    chosen: Mapping[str | None, Updates]


def dense_projections(builder: Builder) -> list[Projection]:
    """Those that an adapter can change: all but routed experts'."""
    return [each for each in builder.projections if each.matrix.values.dim() == 2]


def rank_of(updates: Iterable[Update]) -> int:
    return sum(each.a.shape[0] for each in updates)


@lru_cache(1)
def match_adapters(found: FoundAdapters, model: ModelDescription, dtype: torch.dtype) -> Matched:
    """Reads the files' headers. Raises StartupError."""
    projections = dense_projections(needs_of(model, dtype))
    places = {module: each for each in projections for module in each.modules}

    def match(files: AdapterFiles) -> Updates:
        with blamed_on(files.title):
            return _match(files, places, found.language_model_only)

    own = match(found.own) if found.own else {}
    named: dict[str | None, Updates] = {name: match(files) for name, files in found.named.items()}
    if all(places[module].matrix.kind == "plain" for module in own):
        return Matched(own, named)
    # Rounding quantised weights again would lose most of it, so every job carries it instead.
    return Matched({}, {name: _both(own, more) for name, more in {None: {}, **named}.items()})


def check_adapters(found: FoundAdapters, model: ModelDescription) -> None:
    """Raises StartupError for an adapter that does not fit the model."""
    match_adapters(found, model, torch.float32)


def read_factors(updates: Updates, dtype: torch.dtype) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and scaled B, on the host, with its updates' ranks side by side."""
    stored = [half for group in updates.values() for each in group for half in (each.a, each.b)]
    values = dict(zip(stored, _read(stored), strict=True))

    def checked(update: Update, half: StoredTensor, scale: float) -> Tensor:
        factor = (values[half] * scale).to(dtype)
        if not factor.abs().max().isfinite():
            kind = str(dtype).removeprefix("torch.")
            raise StartupError(
                f"{update.title}: {half.name} has values that are not finite in {kind}"
            )
        return factor

    return {
        module: (
            torch.cat([checked(each, each.a, 1) for each in group]),
            torch.cat([checked(each, each.b, each.scale) for each in group], 1),
        )
        for module, group in updates.items()
    }


def _read(stored: list[StoredTensor]) -> list[Tensor]:
    tensors = [torch.empty(each.shape, dtype=torch.float32, device="cpu") for each in stored]
    if stored:
        copy_tensors(list(zip(stored, tensors, strict=True)))
    return tensors


def _both(first: Updates, second: Updates) -> Updates:
    return {
        module: first.get(module, ()) + second.get(module, ()) for module in {**first, **second}
    }


def _match(files: AdapterFiles, places: Mapping[str, Projection], text_only: bool) -> Updates:
    pairs: dict[str, dict[str, StoredTensor]] = {}
    left_over = []
    for tensor in Checkpoint([files.weights]).values():
        name = tensor.name.removeprefix(_PREFIX)
        if _AUDIO.match(name) or (text_only and _VISION.match(name)):
            continue
        if factor := _FACTOR.fullmatch(name):
            pairs.setdefault(factor[1], {})[factor[2]] = tensor
        else:
            left_over.append(name)
    updates, unplaced = {}, {}
    for spelt, pair in pairs.items():
        if len(pair) < 2:
            raise StartupError(f"{spelt} has only one of lora_A and lora_B: download it again")
        if (module := plain_name(spelt)) in places:
            updates[module] = (_update(files, spelt, pair["A"], pair["B"], places[module]),)
        else:
            unplaced[spelt] = pair["B"]
    # B starts at zero, and stays there in a module that training never ran.
    trained = (each.any() for each in _read([*unplaced.values()]))
    left_over += [spelt for spelt, counts in zip(unplaced, trained, strict=True) if counts]
    if left_over:
        raise _refusal(left_over)
    if not updates:
        raise StartupError(
            "it changes none of this model's modules: check that it is for this model"
        )
    return updates


def _update(
    files: AdapterFiles, spelt: str, a: StoredTensor, b: StoredTensor, place: Projection
) -> Update:
    rank, height = files.rank(spelt), place.modules[plain_name(spelt)]
    for half, shape in ((a, (rank, place.matrix.in_features)), (b, (height, rank))):
        if half.shape != shape or not half.is_float:
            raise StartupError(
                f"{half.name} is {half.dtype} {list(half.shape)}, and this model at rank {rank} "
                f"needs floats of shape {list(shape)}: check that it is for this model"
            )
    return Update(files.title, a, b, files.scale(spelt))


def _refusal(names: list[str]) -> StartupError:
    if not (others := [name for name in names if not _VISION.match(name)]):
        return StartupError(
            f"it changes the vision tower ({names[0]}), where Prong applies no adapter: set "
            f"LANGUAGE_MODEL_ONLY=true to serve text alone, or {MERGE_IT}"
        )
    name = others[0]
    for pattern, kind in _KINDS.items():
        if re.search(pattern, name):
            return StartupError(f"it changes {kind} ({name}), which Prong cannot apply: {MERGE_IT}")
    return StartupError(
        f"it changes {name}, which is no linear layer of this model: check that it is for this "
        f"model, or {MERGE_IT}"
    )
