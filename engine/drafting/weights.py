"""Builds a drafter's layers, and finds their weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.tensors import Checkpoint, Fill, Repack
from ..errors import StartupError
from ..models.config.quantisation import Quantisation
from ..models.network import Network
from .files import FoundDrafter, blamed_on_setting
from .heads import EagleHead, Head, MtpHead

log = logging.getLogger(__name__)

DraftNetwork = Network | Head


class LocatedDrafter(NamedTuple):
    """A drafter as it is stored, the copies that fill it, and the bytes that `found` leaves out."""

    found: FoundDrafter
    network: DraftNetwork
    fills: list[Fill]
    unplanned_bytes: int


def build_drafter(found: FoundDrafter, model: Network) -> DraftNetwork:
    """With empty weights, on the model's device."""
    if found.eagle:
        return EagleHead(found.description, model, found.eagle)
    if found.kind == "mtp":
        return MtpHead(found.description, model)
    return Network(found.description, model.builder.dtype, model.builder.device)


def locate_drafter(
    found: FoundDrafter, model: Network, model_files: Sequence[Path]
) -> LocatedDrafter | None:
    """Downloads its weights if need be. None if it is optional, and they are not all there."""
    files = found.weight_files()
    try:
        with blamed_on_setting():
            return _locate(found, model, files, model_files)
    except StartupError as error:
        if not found.is_optional:
            raise
        # Fine-tuning drops the head, and leaves its line in config.json.
        log.info("The MTP head is left out: %s", error.__cause__)
        return None


def _locate(
    found: FoundDrafter, model: Network, files: Sequence[Path], model_files: Sequence[Path]
) -> LocatedDrafter:
    checkpoint = Checkpoint(files)
    if found.kind == "mtp":
        found = _as_stored(found, checkpoint)
    network = build_drafter(found, model)
    planned = network.builder.nbytes
    if isinstance(network, Head):
        fills = network.locate(checkpoint, model_files)
    else:
        fills = network.locate(files)
    for stored, target in (each for each in fills if not isinstance(each, Repack)):
        stored.expect(target.shape, target.dtype)
    return LocatedDrafter(found, network, fills, network.builder.nbytes - planned)


def _as_stored(head: FoundDrafter, checkpoint: Checkpoint) -> FoundDrafter:
    """A quantiser that never loads an MTP head copies it as it is, and may not say so."""
    scheme = head.description.quantisation.scheme("mtp.layers.0.self_attn.o_proj")
    is_plain = all(each.is_float for name, each in checkpoint.items() if name.startswith("mtp."))
    if is_plain and scheme and scheme.layout != "fp8_at_load":
        return replace(head, description=replace(head.description, quantisation=Quantisation()))
    return head
