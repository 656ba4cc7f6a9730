"""Makes a prompt of a chat's text and its images. Importing it imports no transformers."""

import gc
import logging
import threading
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..config import EngineConfig
from ..errors import ContextTooLongError, EngineStoppedError, InternalError, RequestError
from ..execution.capacity import Capacity
from ..execution.image_inputs import step_bytes
from ..models.config.description import ModelDescription
from ..request import Picture, Tick
from ..scheduling.sequence_group import Prompt
from ..text.tokenizer import Tokenizer
from .family import Layout, Pixels, VisionFamily
from .feature_cache import FeatureCache
from .files import FoundVision
from .placement import EncodedImage, place_images
from .tower_thread import POLL_S, TowerThread, unfit

log = logging.getLogger(__name__)

# Host memory for the features of running and waiting jobs. The cache has what they leave.
MOST_FEATURE_BYTES = 4 << 30
# How long a job waits for others to give some of it back, which they do only as they end.
LONGEST_WAIT_S = 600
# A chat keeps this much of its processed images until their turn, and processes the rest again.
_MOST_PIXEL_BYTES = 256 << 20
_MOST_LAYOUTS = 1024
_FIELD = "messages"


def vision_bytes(
    found: FoundVision, model: ModelDescription, dtype: torch.dtype, capacity: Capacity
) -> int:
    """The device's memory for the tower, its work, and a step's features and spare angles."""
    values = found.family.parameters + found.family.working_values if found.family else 0
    return values * dtype.itemsize + step_bytes(model, dtype, capacity)


class Vision:
    """A model's processor and tower, which load on first use. Its methods block, and raise
    RequestError. `text` is a rendered chat, with the template's placeholder for each picture."""

    def __init__(
        self, found: FoundVision, config: EngineConfig, model: ModelDescription,
        tokenizer: Tokenizer, dtype: torch.dtype, device: torch.device, capacity: Capacity,
    ) -> None:  # fmt: skip
        self._found, self._model, self._tokenizer = found, model, tokenizer
        self._context = capacity.context
        row_shape = (model.images.levels, model.hidden_size)
        self._cache = cache = FeatureCache(MOST_FEATURE_BYTES, row_shape, dtype)
        if found.family:
            self._thread = TowerThread(found.family, found.config, config, dtype, device, cache)
        # By digest, the oldest first. With its layout, a known image is not even decoded.
        self._layouts: dict[bytes, Layout] = {}
        self._lock = threading.Lock()
        # A ticket for each chat that is claiming rows, the oldest first.
        self._line: list[object] = []

    def token_ids(self, text: str, pictures: Sequence[Picture], tick: Tick) -> list[int]:
        """The prompt's ids, whether or not the context could hold them. It runs no tower."""
        pieces = self._split(text, len(pictures))
        return self._expand(pieces, [self._layout(each, tick)[0] for each in pictures], tick)

    def prompt(self, text: str, pictures: Sequence[Picture], tick: Tick) -> Prompt:
        pieces = self._split(text, len(pictures))
        layouts, processed = self._lay_out(pictures, tick)
        ids = self._expand(pieces, layouts, tick, self._context)
        if ids[-1:] == [self._family.feature_id]:
            raise RequestError(_FIELD, "the prompt ends with an image; add some text after it")
        pairs = list(zip(pictures, layouts, strict=True))
        rows = self._claim({each.digest: layout.tokens for each, layout in pairs}, tick)
        for picture in pictures:
            if not self._cache.is_filled(digest := picture.digest):
                pixels = processed.pop(digest, None) or self._process(picture, tick)
                self._thread.encode(digest, pixels, rows[digest], tick)
        images = [EncodedImage(each.digest, rows[each.digest], own.columns) for each, own in pairs]
        places = np.flatnonzero(np.array(ids) == self._family.feature_id)
        return Prompt(ids, images=tuple(place_images(self._model, places, images)))

    def load_ahead(self) -> None:
        """Loads now what the first image would wait for. If that fails, the image tries again."""
        if not self._found.family:
            return
        try:
            self._thread.load()
        except EngineStoppedError:
            pass
        except RequestError as error:
            log.warning("The vision tower did not load: %s", error.problem)

    def close(self) -> None:
        if self._found.family:
            self._thread.close()
        self._cache.clear()

    @property
    def _family(self) -> VisionFamily:
        if self._found.family is None:
            raise unfit(self._found.problem)
        return self._found.family

    def _spell(self, token_id: int) -> str:
        text = self._tokenizer.decode([token_id]) if token_id < self._model.vocab_size else ""
        if not text:
            raise unfit(f"its tokenizer lacks token {token_id}, which config.json names for them")
        return text

    def _split(self, text: str, images: int) -> list[str]:
        """The text before, between and after the images."""
        placeholder = self._spell(self._family.placeholder_id)
        pieces = text.split(placeholder)
        if len(pieces) > images + 1:
            raise _reserved(placeholder)
        if len(pieces) <= images:
            problem = f"the chat template wrote {len(pieces) - 1} of its {images} images"
            raise RequestError(_FIELD, f"{problem}; put them in the user's messages")
        return pieces

    def _lay_out(
        self, pictures: Sequence[Picture], tick: Tick
    ) -> tuple[list[Layout], dict[bytes, Pixels]]:
        """Each picture's layout, and by digest some of the pixels that were made for that."""
        layouts, processed, size = [], {}, 0
        for picture in pictures:
            layout, pixels = self._layout(picture, tick)
            layouts.append(layout)
            if sum(each.tokens for each in layouts) > self._context:
                raise ContextTooLongError(_FIELD, f"over {self._context} tokens", self._context)
            if pixels and (size := size + pixels["pixel_values"].nbytes) <= _MOST_PIXEL_BYTES:
                processed[picture.digest] = pixels
        return layouts, processed

    def _layout(self, picture: Picture, tick: Tick) -> tuple[Layout, Pixels | None]:
        if layout := self._layouts.get(picture.digest):
            return layout, None
        pixels = self._process(picture, tick)
        layout = self._family.layout(pixels, self._spell)
        with self._lock:
            self._layouts[picture.digest] = layout
            if len(self._layouts) > _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        return layout, pixels

    def _process(self, picture: Picture, tick: Tick) -> Pixels:
        tick()
        processor, image = self._thread.processor(tick), picture.decode()
        try:
            return self._family.process(processor, image)
        except ValueError as error:
            problem = f"the model cannot take an image of {image.width} x {image.height} pixels"
            raise RequestError(picture.field, f"{problem} ({error})") from None

    def _expand(
        self, pieces: list[str], layouts: list[Layout], tick: Tick, most: int | None = None
    ) -> list[int]:
        between = [*(layout.text for layout in layouts), ""]
        text, ids = "".join(map(str.__add__, pieces, between)), []
        for run in self._tokenizer.encode_runs(text, _FIELD, framed=False):
            tick()
            ids += run
            if most is not None and len(ids) > most:
                raise ContextTooLongError(_FIELD, f"over {most} tokens", most)
        feature_id = self._family.feature_id
        found, expected = ids.count(feature_id), sum(layout.tokens for layout in layouts)
        if found > expected:
            raise _reserved(self._spell(feature_id))
        if found < expected:
            raise unfit(f"its tokenizer does not read {self._spell(feature_id)} as one token")
        return ids

    def _claim(self, tokens: Mapping[bytes, int], tick: Tick) -> dict[bytes, Tensor]:
        if (total := sum(tokens.values())) > (most := self._cache.most_tokens):
            problem = f"its images have {total} tokens, and this worker holds {most} at once"
            raise RequestError(_FIELD, f"{problem}; send fewer or smaller ones")
        began = collected = time.monotonic()
        self._line.append(ticket := object())
        try:
            # In turn, or small chats could take all that comes free while a large one waits.
            while self._line[0] is not ticket or (rows := self._cache.claim(tokens)) is None:
                tick()
                time.sleep(POLL_S)
                if (now := time.monotonic()) - began > LONGEST_WAIT_S:
                    raise InternalError("worker", "too many images are waiting; send the job again")
                # A job that has failed may still hold its images, in a cycle.
                if self._line[0] is ticket and now - collected > 2:
                    gc.collect()
                    collected = now
        finally:
            self._line.remove(ticket)
        return rows


def _reserved(token: str) -> RequestError:
    return RequestError(_FIELD, f"its text holds {token}, which stands for an image; remove it")
