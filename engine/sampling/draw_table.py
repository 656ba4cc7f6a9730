"""Writes a run of draws as the table that the sampling kernels read."""

import math
from struct import Struct

import numpy as np

from prong.kernels.tables import DRAW, HEADER_WORDS, TOP_K_REQUEST, Records, extra_at, pack, words

from ..plan import DrawPlan, SamplerConfig, integers
from ..request import MAX_BIAS_ENTRIES
from ..token_mask import TokenMask, mask_words

# Beyond these a temperature's product with a logit would overflow, or with -inf be NaN.
_SHARPEST, _BLUNTEST = 1e20, 1e-20
# For each draw: its own, the tokens that finish a beam, and those wanted of it.
_MOST_MASKS = 3
# Those two, the tokens that do not finish it, and the top logprobs.
_MOST_TOP_K_REQUESTS = 4

_TOP_K_REQUEST = Struct("".join(TOP_K_REQUEST[name].char for name in TOP_K_REQUEST.names or ()))


class TopKRequests:
    """The top-k requests over the logits of one run of draws, whose copies start at `copies_at`."""

    def __init__(self, vocab_size: int, copies_at: int) -> None:
        self._vocab_size, self._copies_at = vocab_size, copies_at
        self._packed: list[bytes] = []
        # By the request's index. They have yet to be placed in the table.
        self.masks: dict[int, TokenMask] = {}

    def add_logprobs(self, draw: int, k: int, entries_at: int) -> None:
        """Lists the best of the model's own logits."""
        size = self._vocab_size
        at = draw * size
        self._packed.append(_TOP_K_REQUEST.pack(at, size, k, entries_at, 0, 0, at, -1, 0.0))

    def add_beam(
        self,
        draw: int,
        k: int,
        entries_at: int,
        mask: TokenMask | None,
        inside: bool,
        beam: int,
        total: float,
    ) -> None:
        """Lists the best processed scores inside, or outside, the mask, with `total` added."""
        if mask is not None:
            self.masks[len(self._packed)] = mask
        size, excluded = self._vocab_size, mask is not None and not inside
        copy_at = (draw + self._copies_at) * size
        self._packed.append(
            _TOP_K_REQUEST.pack(copy_at, size, k, entries_at, 0, excluded, draw * size, beam, total)
        )

    def records(self) -> Records:
        return np.frombuffer(bytearray().join(self._packed), TOP_K_REQUEST)


def most_words(draws: int, vocab_size: int) -> int:
    requests = _MOST_TOP_K_REQUESTS * words(TOP_K_REQUEST)
    each = words(DRAW) + requests + _MOST_MASKS * mask_words(vocab_size)
    return HEADER_WORDS + draws * (each + 2 * MAX_BIAS_ENTRIES)


def _record(config: SamplerConfig) -> bytes:
    """A config's part of a draw's record. `scores_row` says only whether logits are copied."""
    filters = config.temperature > 0
    truncates = filters and (config.top_k or config.min_p or config.top_p < 1)
    penalises = (
        config.repetition_penalty != 1 or config.frequency_penalty or config.presence_penalty
    )
    biases = 0 if config.bias is None else len(config.bias) // 2
    copies = biases or penalises or config.beams or (truncates and config.top_logprobs)
    fields = {
        "prompt_length": config.prompt_length,
        "scores_row": bool(copies),
        "biases": biases,
        "normalise": config.beams,
        "repetition": config.repetition_penalty,
        "frequency": config.frequency_penalty,
        "presence": config.presence_penalty,
        "inverse_temperature": min(max(1 / config.temperature, _BLUNTEST), _SHARPEST)
        if filters
        else 1,
        "noise": filters and not config.beams,
        "log_min_p": math.log(config.min_p) if filters and config.min_p else -math.inf,
        "top_k": config.top_k if filters else 0,
        "top_p": max(config.top_p, 1e-30) if filters else 1,
    }
    config.record = np.array(
        tuple([fields.get(name, 0) for name in DRAW.names or ()]), DRAW
    ).tobytes()
    return config.record


class _Extras:
    """Masks and biases, each stored once however many draws use it."""

    def __init__(self, start: int) -> None:
        self.arrays: list[Records] = []
        self._places: dict[int, int] = {}
        self._end = start

    def place(self, array: Records | None) -> int:
        if array is None:
            return 0
        if id(array) not in self._places:
            self._places[id(array)] = self._end
            self.arrays.append(array)
            self._end += len(array)
        return self._places[id(array)]


def write_draw_table(
    plan: DrawPlan, run: range, requests: TopKRequests, copies_at: int
) -> tuple[Records, Records]:
    """Returns the table, and the row that holds each draw's scores."""
    configs = plan.configs[run.start : run.stop]
    packed = bytearray().join([each.record or _record(each) for each in configs])
    draws, numbers = np.frombuffer(packed, DRAW), plan.draw_numbers(run)
    # A record starts with the plan's numbers, of which the last takes two words.
    columns = np.frombuffer(packed, np.int32).reshape(len(run), -1)
    columns[:, :4], columns[:, 4:6] = numbers[:, :4], numbers.view(np.int32)[:, 8:]

    extras, copied = _Extras(extra_at(DRAW, len(run))), draws["scores_row"]
    if plan.masks:
        draws["mask_at"] = places = [extras.place(plan.masks.get(index)) for index in run]
        copied |= integers(places) != 0
    for index in draws["biases"].nonzero()[0].tolist():
        draws["bias_at"][index] = extras.place(configs[index].bias)
    if plan.hooks:
        copied |= [index in plan.hooks for index in run]
    scores_rows = draws["scores_row"] = np.arange(len(run)) + copies_at * copied

    records = requests.records()
    if requests.masks:
        records["mask_at"][[*requests.masks]] = [*map(extras.place, requests.masks.values())]
    return pack(draws, records, extras.arrays), scores_rows
