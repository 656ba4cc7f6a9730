"""A call inside the engine: its prompts, its output stream, and the one budget that they share."""

from collections import deque
from collections.abc import Iterator, Sequence

from ..errors import RequestError
from ..output_stream import OutputStream
from ..request import ChoiceDelta, OutputLimit
from ..scheduling.sequence_group import Call
from .generation import Generation
from .host_work import HostWork
from .prepared_request import HostCost, PreparedRequest

# A call's prompts join the queue a few at a time, so that later calls do not wait for them all.
_MOST_QUEUED_SEQUENCES = 256
# The operator's processors run between a step's kernels, where they cannot be put off.
_MOST_PROCESSED_SEQUENCES = 32
# Each choice's parser keeps the scratch memory of its costliest mask.
_MOST_PARSED_SEQUENCES = 256


class RunningCall(Call):
    """A submitted call: its unstarted requests, its generations and its output stream."""

    def __init__(
        self,
        requests: Sequence[PreparedRequest],
        stream: bool,
        outputs: OutputStream,
        limits: Sequence[OutputLimit] = (),
    ) -> None:
        first = requests[0]
        super().__init__(len(requests) * first.width, sum(len(each.prompt) for each in requests))
        if first.make_hook:
            self.most_running = _MOST_PROCESSED_SEQUENCES
        elif first.host_cost is HostCost.UNBOUNDED:
            self.most_running = _MOST_PARSED_SEQUENCES
        self.stream, self.outputs, self.limits = stream, outputs, limits
        self.unstarted = deque(requests)
        self.generations: dict[Generation, None] = {}
        self.host_cost, self.work = first.host_cost, HostWork()
        # A turn ends only between two choices, so one alone needs none.
        is_lone = len(requests) * first.width == 1 and not first.params.use_beam_search
        self.takes_turns = self.host_cost is HostCost.UNBOUNDED or (
            self.host_cost is HostCost.BOUNDED and not is_lone
        )
        # Its work has once outlasted its turn. From then on, that is done before a step is planned.
        self.is_slow = False
        # Not yet posted: a stream's news, or else the answers of the prompts that have ended.
        self.answers: list[ChoiceDelta] = []
        self._answered_tokens = self._answered_chars = 0
        # When its stream may next be posted to, by the monotonic clock.
        self.news_due = 0.0

    def next_requests(self, step_tokens: int) -> Iterator[PreparedRequest]:
        """As many as keep one step's worth of its prompts waiting."""
        queued = [generation for generation in self.generations if generation.waiting]
        tokens = sum(len(generation.prompt) for generation in queued)
        sequences = sum(len(generation.waiting) for generation in queued)
        while self.unstarted and tokens < step_tokens and sequences < _MOST_QUEUED_SEQUENCES:
            request = self.unstarted.popleft()
            tokens, sequences = tokens + len(request.prompt), sequences + request.width
            yield request

    def update_pause(self) -> None:
        """Pauses it while it waits for its reader or for a long mask, and otherwise resumes it."""
        self.is_paused = self.outputs.is_behind or self.work.is_overdue

    def keep(self, answers: list[ChoiceDelta]) -> None:
        self.answers += answers
        for delta in answers if self.limits and not self.stream else ():
            self._answered_tokens += delta.output_tokens
            self._answered_chars += len(delta.text)

    def take_news(self) -> list[ChoiceDelta]:
        """All that its stream has yet to be sent."""
        news, self.answers = self.answers, []
        for generation in self.generations:
            if generation.stream and not generation.is_held:
                generation.gather_news()
                news += generation.deltas
                generation.deltas = []
        return news

    def check_size(self) -> None:
        """Raises RequestError if the output that it holds back has passed a limit."""
        tokens, chars = self._answered_tokens, self._answered_chars
        for generation in self.generations:
            for output, copies in generation.unsent():
                tokens += copies * len(output.tokens)
                chars += copies * output.decoded_chars
        for most_bytes, token_bytes, problem in self.limits:
            if tokens * token_bytes + chars > most_bytes:
                raise RequestError("output", problem)
