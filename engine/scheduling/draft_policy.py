"""Chooses how many tokens a drafter guesses, by measured acceptance and measured time."""

from dataclasses import dataclass, field

# The share of all time that trying other lengths may lose.
_TRIAL_SHARE = 0.01
# The first step of a trial is still changing over, and the next two may capture graphs.
_TRIAL_STEPS = 4
# Steps that compute a prompt are not timed, so a trial may take longer.
_LONGEST_TRIAL = 12
# Before any measurement: how many guesses are right, and how many more tokens double a step's time.
_FIRST_ACCEPTANCE, _DOUBLING_TOKENS = 0.7, 128


@dataclass(slots=True)
class Acceptance:
    """How often a guess is right when those before it were. About the last `memory` count."""

    memory: int
    right: float = 0.0
    checked: float = 0.0

    def learn(self, proposed: int, accepted: int) -> None:
        checked = min(accepted + 1, proposed)
        kept = (1 - 1 / self.memory) ** checked
        self.right, self.checked = self.right * kept + accepted, self.checked * kept + checked

    def tokens_a_step(self, length: int, prior: float) -> float:
        """What a draft of that length should yield. `prior` counts for four guesses."""
        rate = (self.right + 4 * prior) / (self.checked + 4)
        return sum(rate**count for count in range(length + 1))


@dataclass(slots=True)
class _Load:
    """What is known of steps with about so many sequences."""

    # A step's time for each length of draft, relative to one another.
    costs: list[float]
    # The last few times of each length since the last trial.
    times: dict[int, list[float]] = field(default_factory=dict)
    trials: int = 0


@dataclass(slots=True)
class _Trial:
    """A few steps of another length than the best."""

    length: int
    # A step's time just before it, and what each of its own steps is charged.
    seconds_before: float
    price: float
    steps: int = 0


class DraftPolicy:
    """Takes the length that gives the most tokens a second, which may be 0.

    Times drift with the context, so lengths are compared only back to back: now and then, a few
    steps try another. Those trials also keep the acceptance current while nothing is drafted.
    """

    def __init__(self, cost: float, longest: int) -> None:
        self._cost, self._lengths = cost, range(longest + 1)
        self.acceptance = Acceptance(memory=128)
        self._loads: dict[int, _Load] = {}
        self._load = self._load_of(1)
        # Steps' worth of time that trials may yet lose. The first comes early.
        self._credit = 1.0
        self._best = 0
        self._trial: _Trial | None = None

    def choose(self, running: int) -> int:
        """The length for a step of so many sequences."""
        if (load := self._load_of(running)) is not self._load:
            self._load, self._trial = load, None
            load.times.clear()
        if (trial := self._trial) and trial.steps < _LONGEST_TRIAL:
            trial.steps += 1
            self._credit -= trial.price
            return trial.length
        self._trial = None
        self._best = max(self._lengths, key=self.speed)
        self._credit = min(self._credit + _TRIAL_SHARE, 4.0 * _TRIAL_STEPS)
        if len(load.times.get(self._best, ())) == _TRIAL_STEPS:
            self._consider_trial()
        return self._best

    def speed(self, length: int) -> float:
        """Tokens a second, relative to no draft."""
        costs = self._load.costs
        return self.acceptance.tokens_a_step(length, _FIRST_ACCEPTANCE) * costs[0] / costs[length]

    def affords_catch_up(self, tokens: int, now: int, remaining: int) -> bool:
        """Whether the drafter should compute so many tokens, `now` of them in this step, for a
        sequence that has so many steps to go."""
        if self._best:
            saved = remaining * (1 - 1 / self.speed(self._best))
            return self._cost * tokens / _DOUBLING_TOKENS < saved
        self._credit -= self._cost * (1 + now / _DOUBLING_TOKENS)
        return True

    def observe(self, length: int, seconds: float) -> None:
        """Takes the time of a step that computed no prompt, and whose sequences drafted alike."""
        times = self._load.times
        times[length] = [*times.get(length, ())[1 - _TRIAL_STEPS :], seconds]
        if (trial := self._trial) and len(tried := times.get(trial.length, ())) == _TRIAL_STEPS:
            self._correct(trial.length, min(tried[1:]) / trial.seconds_before)
            self._trial = None

    def _load_of(self, running: int) -> _Load:
        if (size := running.bit_length()) not in self._loads:
            each = self._cost + running / (_DOUBLING_TOKENS + running)
            self._loads[size] = _Load([1 + length * each for length in self._lengths])
        return self._loads[size]

    def _consider_trial(self) -> None:
        load, best = self._load, self._best
        # No draft comes first, since a drafter must never be left on at a loss.
        others = [
            each for each in (0, best + 1, best - 1) if each in self._lengths and each != best
        ]
        tried = others[load.trials % len(others)]
        lost = load.costs[tried] / load.costs[best] * (1 - self.speed(tried) / self.speed(best))
        # Once for each load, a drafter that seems to pay is tried whatever that costs.
        if self._credit >= _TRIAL_STEPS * (price := max(lost, 0.1)) or (best and not load.trials):
            self._trial, load.times = _Trial(tried, min(load.times[best]), price), {}
            load.trials += 1

    def _correct(self, tried: int, ratio: float) -> None:
        """Follows a trial, whose steps took `ratio` times as long as those before it."""
        costs, before = self._load.costs, self._best
        if self._load.trials > 1:
            ratio = (ratio * costs[tried] / costs[before]) ** 0.5
        # Costs are taken to be a first token's, and then the same for each further one.
        (short, long), gap = sorted((tried, before)), ratio if tried > before else 1 / ratio
        if short:
            each = max(gap - 1, 0.01) * costs[short]
            costs[1:] = [max(costs[short] + each * (at - short), 1) for at in self._lengths[1:]]
        else:
            scale = max(gap - 1, 0.01) / max(costs[long] - 1, 0.01)
            costs[1:] = [1 + (cost - 1) * scale for cost in costs[1:]]


class FixedLength(DraftPolicy):
    """Always drafts the longest, whatever that costs."""

    def choose(self, running: int) -> int:
        return self._lengths[-1]

    def speed(self, length: int) -> float:
        return self.acceptance.tokens_a_step(length, _FIRST_ACCEPTANCE)

    def affords_catch_up(self, tokens: int, now: int, remaining: int) -> bool:
        return True
