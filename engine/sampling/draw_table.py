"""Writes a run of draws as the table that the sampling kernels read."""

import math

import numpy as np

from prong.kernels.tables import DRAW, HEADER_WORDS, TOP_K_REQUEST, Records, extra_at, pack, words

from ..plan import DrawPlan, SamplerConfig
from ..request import MAX_BIAS_ENTRIES
from ..token_mask import TokenMask, mask_words

# Beyond these a temperature's product with a logit would overflow, or with -inf be NaN.
_SHARPEST, _BLUNTEST = 1e20, 1e-20
# For each draw: its own, the tokens that finish a beam, and those wanted of it.
_MOST_MASKS = 3
# Those two, the tokens that do not finish it, and the top logprobs.
_MOST_TOP_K_REQUESTS = 4

# With its mask still to be placed: draw, k, entries_at, mask, excluded bit, beam, offset.
# A negative beam reads the model's own logits, and any other the processed scores.
TopKRequest = tuple[int, int, int, TokenMask | None, int, int, float]


def most_words(draws: int, vocab_size: int) -> int:
    requests = _MOST_TOP_K_REQUESTS * words(TOP_K_REQUEST)
    each = words(DRAW) + requests + _MOST_MASKS * mask_words(vocab_size)
    return HEADER_WORDS + draws * (each + 2 * MAX_BIAS_ENTRIES)


def _record(config: SamplerConfig) -> bytes:
    """A config's part of a draw's record. `scores_row` says only whether logits are copied."""
    record = np.zeros(1, DRAW)
    filters = config.temperature > 0
    truncates = filters and (config.top_k or config.min_p or config.top_p < 1)
    penalises = (
        config.repetition_penalty != 1 or config.frequency_penalty or config.presence_penalty
    )
    biases = 0 if config.bias is None else len(config.bias) // 2
    copies = biases or penalises or config.beams or (truncates and config.top_logprobs)
    for name, value in {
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
    }.items():
        record[name] = value
    config.record = record.tobytes()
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
    plan: DrawPlan, run: range, requests: list[TopKRequest], copies_at: int, vocab_size: int
) -> tuple[Records, Records]:
    """Returns the table, and the row that holds each draw's scores."""
    configs = plan.configs[run.start : run.stop]
    draws = np.frombuffer(
        bytearray().join([each.record or _record(each) for each in configs]), DRAW
    )
    columns = plan.draw_columns(run)
    for name, column in zip(("hidden", "row", "length", "target", "key_low"), columns, strict=True):
        draws[name] = column
    draws["key_high"] = columns[-1] >> 32

    extras = _Extras(extra_at(DRAW, len(run)))
    if plan.masks:
        draws["mask_at"] = [extras.place(plan.masks.get(index)) for index in run]
    for index in np.flatnonzero(draws["biases"]):
        draws["bias_at"][index] = extras.place(configs[index].bias)
    copied = (draws["scores_row"] | draws["mask_at"]) != 0
    if plan.hooks:
        copied |= [index in plan.hooks for index in run]
    scores_rows = draws["scores_row"] = np.arange(len(run)) + copies_at * copied

    records = []
    for draw, k, entries_at, mask, excluded_bit, beam, offset in requests:
        logits_at = (draw - run.start) * vocab_size
        source_at = logits_at if beam < 0 else logits_at + copies_at * vocab_size
        mask_at = extras.place(mask)
        records.append(
            (source_at, vocab_size, k, entries_at, mask_at, excluded_bit, logits_at, beam, offset)
        )
    return pack(draws, np.array(records, TOP_K_REQUEST), extras.arrays), scores_rows
