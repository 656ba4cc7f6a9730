"""The engine's parts with no thread, so that a test decides what arrives at which step."""

import threading
from pathlib import Path

import torch

from prong.engine.checkpoint.hub import fetch_metadata, fetch_tokenizer, fetch_weights
from prong.engine.checkpoint.tensors import copy_tensors
from prong.engine.config import EngineConfig
from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.drafting.files import find_drafter
from prong.engine.drafting.stage import DraftStage
from prong.engine.drafting.weights import locate_drafter
from prong.engine.engine import assemble
from prong.engine.errors import RequestError
from prong.engine.execution.cache_layout import least_pool
from prong.engine.execution.capacity import Capacity
from prong.engine.execution.runner import DecoderRunner
from prong.engine.loading import Loaded
from prong.engine.models.config.description import read_description
from prong.engine.models.network import Network
from prong.engine.output_stream import OutputStream
from prong.engine.request import SamplingParams
from prong.engine.sampling.processors import Processors
from prong.engine.scheduling.draft_policy import FixedLength
from prong.engine.search.call import RunningCall
from prong.engine.text.tokenizer import Tokenizer
from tests.support.accounts import check_accounts
from tests.support.gpu import EAGER

_tokenizers = {}


class Rig:
    def __init__(
        self,
        model: Path | str,
        *,
        device="cpu",
        dtype=torch.float32,
        prefix_caching=True,
        draft_tokens=0,
        graphs=True,
        processors=(),
        settings=None,
        turn_s=600,
        overlaps=True,
        blocks=None,
        draft_length=None,
        equip=lambda network, capacity: {},
        **sizes,
    ):
        """The pool has room for `pages` pages and, if the model needs any, `blocks` blocks.
        `equip` gives the runner's further keywords. `draft_length` replaces a drafter's policy."""
        config = EngineConfig(str(model), **(settings or {}))
        self.model = read_description(fetch_metadata(config), config)
        if model not in _tokenizers:
            _tokenizers[model] = Tokenizer(fetch_tokenizer(config), self.model.vocab_size)
        self.tokenizer = _tokenizers[model]
        network = Network(self.model, dtype, device)
        copy_tensors(network.locate(fetch_weights(config)))
        small = {"pages": 512, "rows": 64, "context": 512, "prefill_tokens": 256, "segment": 64}
        asked = Capacity(**{"draws": 32, "partials": 256, **small, **sizes})
        least = least_pool(self.model, dtype, asked)
        if blocks is None:
            blocks = asked.pages if least.window else 3 * asked.rows
        self.capacity = capacity = least.holding(asked.pages, blocks)
        graphed = graphs and network.embedding.is_cuda and not EAGER
        self.runner = DecoderRunner(
            network, capacity, capture_cuda_graph if graphed else None, **equip(network, capacity)
        )
        # Nothing may depend on what a free page holds.
        cache = self.runner.decoder.cache
        for tensor in (
            cache.keys_and_values,
            cache.window_keys_and_values,
            *(cache.recurrent or ()),
        ):
            tensor.fill_(torch.nan)
        self.drafter = load_drafter(config, self.model, self.runner)
        loaded = Loaded(
            self.model, self.tokenizer, self.runner, Processors(processors), None, self.drafter
        )
        self.preparer, self.stepper = assemble(
            loaded, prefix_caching, draft_tokens, turn_s, overlaps
        )
        self.scheduler = self.stepper.scheduler
        self.cache_manager = self.scheduler.cache_manager
        self.may_spoil = False
        if self.drafter and draft_length:
            self.scheduler.draft_planner.policy = SetLengths(draft_length)

    @property
    def logits(self):
        """Of the last run of draws."""
        return self.runner.sampler._buffers.logits

    def submit(self, prompt, stream=False, **params):
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        return self.submit_call([prompt], stream, **params)

    def submit_call(self, prompts, stream=False, limits=(), **params):
        reply = OutputStream(self._attend_to)
        requests = self.preparer.prepare(prompts, SamplingParams(**params))
        self.stepper.add(RunningCall(requests, stream, reply, limits))
        return reply

    def _attend_to(self, reply):
        # Another thread says so only to wake an engine that sleeps.
        if threading.current_thread() is threading.main_thread():
            self.stepper.attend_to(reply)

    def step(self):
        self.stepper.step()
        self.check_pages()

    def drain(self):
        while self.stepper.calls or self.stepper.busy:
            self.step()
        assert self.cache_manager.pool.free == self.capacity.pages
        for each in self.cache_manager.cache_groups:
            assert each.pool.free == each.pool.total and not each.held
        assert self.cache_manager.running == 0
        # Computing a job again would otherwise hide a read of the NaN in free pages.
        assert self.may_spoil or not self.stepper.spoilt_jobs

    def run(self, prompt, **params):
        reply = self.submit(prompt, **params)
        self.drain()
        return choices(reply)

    def run_together(self, jobs):
        """Each job is (prompt, params). A job that fails gives its error's text."""
        replies = [self.submit(prompt, **params) for prompt, params in jobs]
        self.drain()
        return [outcome(reply) for reply in replies]

    def run_squeezed(self, jobs, after=12):
        """As `run_together`, but the free pages are taken away until something is preempted."""
        replies, pool = (
            [self.submit(prompt, **params) for prompt, params in jobs],
            self.cache_manager.pool,
        )
        for _ in range(after):
            self.step()
        taken = []
        while not self.scheduler.preemptions:
            assert self.stepper.calls, "nothing was preempted"
            taken += [pool.take() for _ in range(pool.free)]
            self.stepper.step()
        pool.release(taken)
        self.drain()
        return [outcome(reply) for reply in replies]

    def check_pages(self):
        check_accounts(self.scheduler)


class SetLengths(FixedLength):
    """Drafts as many tokens in each step as a function says."""

    def __init__(self, length):
        super().__init__(0, 7)
        self.choose = lambda running: length()


def load_drafter(config, model, runner):
    found = find_drafter(fetch_metadata(config), config, model)
    located = found and locate_drafter(found, runner.decoder.network, fetch_weights(config))
    if not located:
        return None
    copy_tensors(located.fills)
    stage = DraftStage(located.network, runner, found.length)
    for tensor in (stage.cache.keys_and_values, stage.cache.window_keys_and_values):
        tensor.fill_(torch.nan)
    return stage


def choices(reply):
    (whole,) = reply
    return whole


def outcome(reply):
    try:
        return choices(reply)
    except RequestError as error:
        return str(error)


def assert_same_choices(found, expected, tolerance=1e-4):
    """A tolerance of 0 asks for the same bits."""
    if isinstance(found, str) or isinstance(expected, str):
        assert found == expected
        return
    facts, numbers = zip(_split(found), _split(expected), strict=True)
    assert facts[0] == facts[1]
    torch.testing.assert_close(*numbers, atol=tolerance, rtol=tolerance / 10)


def _split(deltas):
    facts, numbers = [], []
    for delta in deltas:
        facts.append((delta.index, delta.text, delta.token_ids, delta.output_tokens))
        facts.append((delta.finish_reason, delta.stop_reason))
        numbers += [delta.score or 0, delta.cumulative_logprob or 0]
        for each in filter(None, [*(delta.prompt_logprobs or ()), *(delta.logprobs or ())]):
            numbers += [each.logprob, *(logprob for _, logprob in each.top)]
    return facts, torch.tensor(numbers, dtype=torch.float64)
