"""Builds a drafter's layers, and finds their weights."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.tensors import Fill, Repack
from ..errors import StartupError
from ..models.network import Network
from .files import FoundDrafter, blamed_on_setting
from .heads import EagleHead, Head, MtpHead

log = logging.getLogger(__name__)

DraftNetwork = Network | Head


class LocatedDrafter(NamedTuple):
    """A drafter, the copies that fill it, and the bytes that its config did not imply."""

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
    files, network = found.weight_files(), build_drafter(found, model)
    planned = network.builder.nbytes
    try:
        with blamed_on_setting():
            fills = (
                network.locate(files, model_files)
                if isinstance(network, Head)
                else network.locate(files)
            )
            for stored, target in (each for each in fills if not isinstance(each, Repack)):
                stored.expect(target.shape, target.dtype)
    except StartupError as error:
        if not found.is_optional:
            raise
        # Fine-tuning drops the head, and leaves its line in config.json.
        log.info("The MTP head is left out: %s", error.__cause__)
        return None
    return LocatedDrafter(network, fills, network.builder.nbytes - planned)
