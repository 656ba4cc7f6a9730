"""Steers a drafter's passes on the device, where alone it is known how much of the last draft
was right.

A lane is one sequence that drafts. Its window of tokens is fixed by the host, and covers every
place at which its true last token, its frontier, may be. Each pass draws one place further on.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .norm import load_normalised, normalised, row_configuration
from .tables import (
    DRAW,
    DRAWN,
    DRAWN_POSITIONS,
    HEADER,
    draw_record,
    drawn_token,
    main_records,
    offsets,
    words,
)

_FIELDS = (
    "row",
    "base",  # the first position whose token the step before draws
    "checked",  # how many guesses that step checks, from `base` on
    "length",  # of the new draft
    "first_token",  # in the window: the one that predicts the token after `base`
    "source",  # for a head: that token's index in the step before
)
LANE = np.dtype([*((name, "i4") for name in _FIELDS), ("guesses", "i4", DRAWN_POSITIONS)])
ROW, BASE, CHECKED, DRAFT_LENGTH, FIRST_TOKEN, SOURCE, GUESSES = offsets(LANE, *LANE.names or ())
LANE_WORDS = tl.constexpr(words(LANE))
LENGTH, TARGET = offsets(DRAW, "length", "target")
_BLOCK = 1024


@triton.jit(do_not_specialize=["has_features"])
def _find_frontiers(
    progress, lanes, next_tokens, features, inputs, width, has_features,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    if tl.program_id(0) < tl.load(lanes):
        lane, ahead = lanes + HEADER + tl.program_id(0) * LANE_WORDS, tl.arange(0, DRAWN)
        checked, last = (
            tl.load(lane + CHECKED),
            tl.load(lane + CHECKED) + tl.load(lane + DRAFT_LENGTH),
        )
        places = drawn_token(next_tokens, tl.load(lane + ROW), tl.load(lane + BASE) + ahead)
        is_right = tl.load(places, ahead < checked, -1) == tl.load(lane + GUESSES + ahead)
        accepted = tl.min(tl.where(is_right & (ahead < checked), DRAWN, ahead))
        # Whatever the window's last places held, they must hold tokens.
        tl.store(places, 0, (ahead > checked) & (ahead <= last))
        tl.store(progress + 2 * tl.program_id(0), accepted)
        tl.store(progress + 2 * tl.program_id(0) + 1, 0)
        source, first = tl.load(lane + SOURCE).to(tl.int64), tl.load(lane + FIRST_TOKEN)
        for token in range(0, (last + 2) * has_features):
            for start in range(0, width, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                known = features + (source + tl.minimum(token, accepted)) * width + columns
                values = tl.load(known, columns < width)
                tl.store(inputs + (first + token) * width + columns, values, columns < width)


def _frontiers_in_torch(
    progress: Tensor, lanes: Tensor, next_tokens: Tensor, carry: tuple[Tensor, Tensor] | None
) -> None:
    for index, lane in enumerate(main_records(lanes, LANE)):
        drawn, checked = next_tokens.numpy()[lane["row"]], lane["checked"]
        places = (lane["base"] + np.arange(checked + lane["length"] + 1)) % DRAWN_POSITIONS
        accepted = int(np.cumprod(drawn[places[:checked]] == lane["guesses"][:checked]).sum())
        drawn[places[checked + 1 :]] = 0
        progress.numpy()[index] = accepted, 0
        if carry:
            (features, inputs), tokens = carry, torch.arange(len(places) + 1)
            known = features[int(lane["source"]) + tokens.clamp(max=accepted)]
            inputs[int(lane["first_token"]) + tokens] = known


@operation(_frontiers_in_torch)
def find_frontiers(
    progress: Tensor, lanes: Tensor, next_tokens: Tensor, carry: tuple[Tensor, Tensor] | None
) -> None:
    """Starts each lane's `progress`: how many guesses were right, and how many passes have run.

    For a head, `carry` is the features of the step before, and the window's, which it fills.
    """
    features, inputs = carry or (progress, progress)
    launch(
        _find_frontiers, (len(progress),), progress, lanes, next_tokens, features, inputs,
        features.shape[1], int(carry is not None), BLOCK=4096, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["carries"])
def _aim_draws(
    normed, hidden, scale, progress, lanes, draws, inputs, width, epsilon, offset, carries,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    index, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if index < tl.load(lanes):
        lane, inside = lanes + HEADER + index * LANE_WORDS, columns < width
        passes, length = tl.load(progress + 2 * index + 1), tl.load(lane + DRAFT_LENGTH)
        ahead = tl.load(progress + 2 * index) + tl.minimum(passes, length - 1)
        token = tl.load(lane + FIRST_TOKEN) + ahead
        values = load_normalised(hidden + token * width, scale, columns, width, epsilon, offset)
        tl.store(normed + index * width + columns, values, inside)
        if (carries != 0) & (passes < length):
            if carries == 1:
                values = tl.load(hidden + token * width + columns, inside).to(tl.float32)
            tl.store(inputs + (token + 1) * width + columns, values, inside)
        tl.store(draw_record(draws, index) + LENGTH, tl.load(lane + BASE) + ahead + 1)
        # A draw with a target leaves `next_tokens` alone.
        tl.store(draw_record(draws, index) + TARGET, 0, passes >= length)
        tl.debug_barrier()
        tl.store(progress + 2 * index + 1, passes + 1)


def _aim_in_torch(
    normed: Tensor,
    hidden: Tensor,
    norm: tuple[Tensor, float, float],
    progress: Tensor,
    lanes: Tensor,
    draws: Tensor,
    inputs: Tensor | None = None,
    carries_normed: bool = False,
) -> None:
    records, aimed = main_records(lanes, LANE), main_records(draws, DRAW)
    accepted, passes = progress.numpy()[: len(records)].T
    ahead, is_live = (
        accepted + np.minimum(passes, records["length"] - 1),
        passes < records["length"],
    )
    tokens = torch.from_numpy(records["first_token"] + ahead).long()
    normed[: len(tokens)] = normalised(hidden[tokens], *norm)
    if inputs is not None:
        carried = normed[: len(tokens)] if carries_normed else hidden[tokens]
        inputs[tokens[is_live] + 1] = carried[is_live]
    aimed["length"] = records["base"] + ahead + 1
    aimed["target"][~is_live] = 0
    passes += 1


@operation(_aim_in_torch)
def aim_draws(
    normed: Tensor,
    hidden: Tensor,
    norm: tuple[Tensor, float, float],
    progress: Tensor,
    lanes: Tensor,
    draws: Tensor,
    inputs: Tensor | None = None,
    carries_normed: bool = False,
) -> None:
    """Ends a pass. It normalises each lane's newest hidden state, by a scale, an epsilon and an
    offset, and sets the position of the lane's draw, which no kernel reads before `await_inputs`.

    For a head, that state, or its normalised form, is the next token's feature in `inputs`.
    """
    (scale, epsilon, offset), width = norm, hidden.shape[1]
    carries = 0 if inputs is None else 1 + carries_normed
    launch(
        _aim_draws, (len(normed),), normed, hidden, scale, progress, lanes, draws,
        hidden if inputs is None else inputs, width, epsilon, offset, carries,
        **row_configuration(width),
    )  # fmt: skip


@triton.jit(do_not_specialize=["vocab", "own_vocab"])
def _spread_logits(
    logits, own, own_ids, table, vocab, own_vocab, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    draw, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if draw < tl.load(table):
        places = tl.load(own_ids + ids, ids < vocab, -1)
        values = tl.load(own + draw * own_vocab + places, places >= 0, float("-inf"))
        tl.store(logits + draw * vocab + ids, values, ids < vocab)


def _spread_in_torch(logits: Tensor, own: Tensor, own_ids: Tensor, table: Tensor) -> None:
    count = table.numpy()[0]
    logits[:count] = torch.where(own_ids >= 0, own[:count, own_ids], -torch.inf)


@operation(_spread_in_torch)
def spread_logits(logits: Tensor, own: Tensor, own_ids: Tensor, table: Tensor) -> None:
    """Brings a drafter's `own` logits to the model's vocabulary, whose ids decide the noise.
    `own_ids` has the drafter's id for each of the model's, or -1."""
    draws, vocab = logits.shape
    launch(
        _spread_logits, (draws, triton.cdiv(vocab, _BLOCK)), logits, own, own_ids, table, vocab,
        own.shape[1], BLOCK=_BLOCK,
    )  # fmt: skip
