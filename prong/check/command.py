"""`prong check`: does a job get the same answer however it is scheduled?"""

import math
import time
from dataclasses import replace

from prong.engine.config import EngineConfig
from prong.engine.errors import RequestError
from prong.engine.loading import Loading
from prong.engine.logprobs import TokenLogprob
from prong.engine.request import ChoiceDelta

# A CPU's matmuls sum in an order that depends on the batch. On real weights that alone moves a
# logprob by 4e-5 after text, and by 1.3e-4 after an image.
CPU_TOLERANCE = 1e-3


def run_check(config: EngineConfig) -> int:
    """Prints a line for each trial and a verdict, and returns the exit status."""
    with Loading(config) as loading:
        from prong.check.trials import Trials

        trials = Trials(config, loading.finish())
    began, broken, untried = time.monotonic(), [], []
    tolerance = CPU_TOLERANCE if trials.on_cpu else 0.0
    rule = f"to {tolerance}, as on any CPU" if trials.on_cpu else "bit for bit"
    print(f"Comparing greedy, sampled, forked and beam jobs with their solo runs, {rule}:")
    try:
        for name, pairs in trials.run():
            if isinstance(pairs, str):
                untried.append(name)
                outcome = f"not tried: {pairs}"
            else:
                gap = max(difference(*pair, tolerance) for pair in pairs)
                if gap > tolerance:
                    broken.append(name)
                outcome = _outcome(gap, tolerance)
            print(f"  {name:<16}{outcome}", flush=True)
    except RequestError as error:
        print(f"The check could not finish, since a job failed: {error}")
        return 1
    verdict = f"DOES NOT HOLD ({', '.join(broken)})" if broken else "holds"
    but = f"; not tried: {', '.join(untried)}" if untried else ""
    took_s = time.monotonic() - began
    print(f"The promise {verdict} for {config.model} on {trials.device_name}{but}. {took_s:.0f} s.")
    return int(bool(broken))


def difference(found: list[ChoiceDelta], expected: list[ChoiceDelta], tolerance: float) -> float:
    """The widest gap between two answers' logprobs: infinite if their tokens part without a tie."""
    # How much of the prompt was cached is no part of the answer.
    found, expected = ([replace(d, cached_tokens=0) for d in each] for each in (found, expected))
    if found == expected:
        return 0.0
    if len(found) != len(expected):
        return math.inf
    gap = max(_choice_gap(*pair, tolerance) for pair in zip(found, expected, strict=True))
    return gap if tolerance else gap or math.inf


def _choice_gap(found: ChoiceDelta, expected: ChoiceDelta, tolerance: float) -> float:
    if found.token_ids != expected.token_ids and found.score and expected.score:
        is_tie = abs(found.score - expected.score) < tolerance
        return 0.0 if is_tie else math.inf
    gap = 0.0
    for ours, theirs in zip(found.logprobs or (), expected.logprobs or (), strict=True):
        assert ours and theirs
        gaps = [abs(a - b) for a, b in zip(_values(ours), _values(theirs), strict=True) if a != b]
        gap = max([gap, *gaps])
        if ours.token_id != theirs.token_id:
            return gap if gap < tolerance else math.inf
    return gap


def _values(row: TokenLogprob) -> list[float]:
    return [row.logprob, *(logprob for _, logprob in row.top)]


def _outcome(gap: float, tolerance: float) -> str:
    if gap == math.inf:
        return "DIFFERS: other tokens"
    if gap > tolerance:
        return f"DIFFERS: logprobs by up to {gap:.1e}"
    return f"same, within {gap:.1e}" if gap else "same"
