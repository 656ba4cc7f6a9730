"""The ways in which `prong check` schedules its jobs. Each gets an engine on the same weights."""

import gc
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image

from prong.engine.config import EngineConfig
from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.drafting.files import DraftLength
from prong.engine.drafting.stage import DraftStage
from prong.engine.engine import Engine, assemble
from prong.engine.errors import RequestError, StartupError
from prong.engine.execution.runner import DecoderRunner
from prong.engine.loading import Loaded
from prong.engine.output_stream import OutputStream
from prong.engine.plan import PAGE_SIZE
from prong.engine.request import ChoiceDelta, Picture, SamplingParams, go_on
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.search.call import RunningCall
from prong.engine.stats import EngineStats
from prong.engine.text.chat_images import image_sign
from prong.engine.vision.encoder import Vision

Answer = list[ChoiceDelta]
# What was found, each beside what was expected; or why nothing was tried.
Outcome = list[tuple[Answer, Answer]] | str
_Job = tuple[list[int] | Prompt, SamplingParams]

# Enough to need another page, and then another.
_OUTPUT = 36
_REPETITIVE = 24
_DRAFTS = DraftLength(3, is_adaptive=False)
_SAMPLED = SamplingParams(
    max_tokens=_OUTPUT, temperature=0.9, top_k=0, top_p=1, seed=5, logprobs=3, ignore_eos=True
)
_MOST_ADAPTERS = 4
_IMAGE_SIZE = 160, 120
_WORDS = "the river old town and a of was in stone bridge people came to see north market"


class Trials:
    """Runs probe jobs alone and then in each way of scheduling, and pairs up their answers."""

    def __init__(self, config: EngineConfig, loaded: Loaded) -> None:
        """Keeps the weights of `loaded` and not its cache, whose room the trials use."""
        self._config = config
        self._model, self._tokenizer, runner, self._processors, *_ = loaded
        if not isinstance(runner, DecoderRunner):
            raise StartupError("this model runs in transformers' code, outside the promise")
        self._network, capacity = runner.decoder.network, runner.capacity
        self._drafter = loaded.drafter.network if loaded.drafter else None
        self._adapters, self._vision = runner.adapters, loaded.vision
        self.on_cpu = runner.device.type == "cpu"
        self.device_name = "the CPU" if self.on_cpu else torch.cuda.get_device_name()
        self._graphed = not (self.on_cpu or config.enforce_eager)
        # On a GPU, past two of attention's segments.
        length = 70 if self.on_cpu else 2 * capacity.segment + 100
        length = min(length, capacity.context - _REPETITIVE - _OUTPUT)
        if length < 4 * PAGE_SIZE or capacity.pages < 32 or capacity.rows < 4:
            raise StartupError(
                "the check needs more room: unset MAX_MODEL_LEN, KV_CACHE_TOKENS and MAX_NUM_SEQS"
            )
        context = length + _REPETITIVE + _OUTPUT
        pages = min(capacity.pages, capacity.holding(2048, 512).pages)
        self._largest = replace(capacity, pages=pages)
        self._capacity = replace(self._largest, context=context)
        self._random = random.Random(0)
        self._prompt = prompt = self._text(length)
        two = tuple(sorted(set(prompt))[-2:])
        self._probes: list[_Job] = [
            (prompt, replace(_SAMPLED, temperature=0)),
            (prompt, replace(_SAMPLED, n=3, top_k=200, top_p=0.9, presence_penalty=0.5)),
            # Two tokens soon repeat, which makes for drafts.
            (
                prompt + self._random.choices(two, k=_REPETITIVE),
                replace(_SAMPLED, allowed_token_ids=two),
            ),
            (prompt, replace(_SAMPLED, use_beam_search=True, n=4, max_tokens=PAGE_SIZE)),
        ]

    def run(self) -> Iterator[tuple[str, Outcome]]:
        probes, prompt = self._probes, self._prompt
        # Made first, since an engine that closes ends the chat template's process.
        chats = self._chats(self._vision) if self._vision else []
        solo = [[probe] for probe in probes]
        alone, _ = self._answers(solo, graphed=False)

        def beside_alone(answers: list[Answer]) -> Outcome:
            return list(zip(answers[-len(alone) :], alone, strict=True))

        if self._graphed:
            yield "CUDA graphs", beside_alone(self._answers(solo)[0])
        else:
            yield "CUDA graphs", "there are none on a CPU or with ENFORCE_EAGER"

        others = [self._other() for _ in range(6 if self.on_cpu else 200)]
        yield "batching", beside_alone(self._answers([others + probes], caching=True)[0])

        warming = (prompt[:-20] + self._text(3), replace(_SAMPLED, max_tokens=1))
        answers, stats = self._answers([[warming], probes], caching=True)
        yield "a cache hit", beside_alone(answers) if stats.cached_prompt_tokens else "none came"

        chunk = len(prompt) // 6 | 1
        yield "chunked prefill", beside_alone(self._answers([probes], prefill_tokens=chunk)[0])

        answers, preemptions = self._answers_short_of_room(probes)
        yield "preemption", beside_alone(answers) if preemptions else "none came"

        answers, stats = self._answers([solo[2]], speculation=True)
        yield "speculation", [(answers[0], alone[2])] if stats.drafted_tokens else "no draft came"

        if self._drafter:
            answers, stats = self._answers([probes], drafting=True)
            yield "the drafter", beside_alone(answers) if stats.drafted_tokens else "no draft came"

        if names := [*self._config.lora_modules][:_MOST_ADAPTERS]:
            jobs: list[_Job] = [
                (prompt, replace(_SAMPLED, adapter=name)) for name in (None, *names)
            ]
            yield "adapters", self._alone_and_among(jobs, others)

        if isinstance(chats, str):
            yield "images", chats
        elif chats:
            context = max(len(chats[0].token_ids) + _OUTPUT, self._capacity.context)
            jobs = [(chat, _SAMPLED) for chat in chats]
            yield "images", self._alone_and_among(jobs, others, context=context)

        wider = replace(probes[1][1], n=5 if self.on_cpu else 70)
        [answer], _ = self._answers([[(prompt, wider)]])
        yield "a larger n", [(answer[: len(alone[1])], alone[1])]

    def _alone_and_among(self, jobs: list[_Job], others: list[_Job], **sizes: Any) -> Outcome:
        alone, _ = self._answers([[job] for job in jobs], graphed=False, **sizes)
        among, _ = self._answers([others + jobs], caching=True, **sizes)
        return list(zip(among[len(others) :], alone, strict=True))

    def _chats(self, vision: Vision) -> list[Prompt] | str:
        """Two that differ only in their pixels, or why there are none."""
        chat = [{"role": "user", "content": image_sign(0) + _WORDS}]
        try:
            text, _ = self._tokenizer.render_with_images(chat, {})
            return [vision.prompt(text, [self._picture()], go_on) for _ in range(2)]
        except RequestError as error:
            return error.problem

    def _answers(
        self,
        rounds: list[list[_Job]],
        *,
        graphed: bool = True,
        caching: bool = False,
        speculation: bool = False,
        drafting: bool = False,
        **sizes: Any,
    ) -> tuple[list[Answer], EngineStats]:
        """A round's jobs run together, once the round before has ended."""
        config = replace(self._config, enable_prefix_caching=caching, speculation=speculation)
        answers: list[Answer] = []
        with Engine(config, self._loaded(graphed, drafting, **sizes)) as engine:
            for jobs in rounds:
                requests = [engine.prepare([prompt], params) for prompt, params in jobs]
                streams = [engine.submit(request, False) for request in requests]
                answers += [answer for stream in streams for answer in stream]
            return answers, engine.stats()

    def _answers_short_of_room(self, jobs: list[_Job]) -> tuple[list[Answer], int]:
        """The free pages are taken away for a while. Also returns how many preemptions came."""
        preparer, stepper = assemble(self._loaded(graphed=True), True, draft_tokens=0)
        pool = stepper.scheduler.cache_manager.pool
        streams = [OutputStream(stepper.attend_to) for _ in jobs]
        for (prompt, params), stream in zip(jobs, streams, strict=True):
            stepper.add(RunningCall(preparer.prepare([prompt], params), False, stream, ()))
        while stepper.busy and stepper.totals.generated_tokens < PAGE_SIZE:
            stepper.step()
        taken = [pool.take() for _ in range(pool.free)]
        for _ in range(_OUTPUT):
            stepper.step()
        pool.release(taken)
        while stepper.busy:
            stepper.step()
        preparer.close()
        return [answer for stream in streams for answer in stream], stepper.scheduler.preemptions

    def _loaded(self, graphed: bool, drafting: bool = False, **sizes: Any) -> Loaded:
        gc.collect()  # The last engine's cache makes way for this one's.
        capture = capture_cuda_graph if graphed and self._graphed else None
        sizes = {name: min(size, getattr(self._largest, name)) for name, size in sizes.items()}
        capacity = replace(self._capacity, **sizes)
        runner = DecoderRunner(self._network, capacity, capture, self._adapters, bool(self._vision))
        stage = DraftStage(self._drafter, runner, _DRAFTS) if drafting and self._drafter else None
        return Loaded(self._model, self._tokenizer, runner, self._processors, drafter=stage)

    def _other(self) -> _Job:
        """Half of them share a part of the probes' prompt, and so its attention."""
        rng, prompt = self._random, self._prompt
        shared = prompt[: rng.choice([0, rng.randrange(len(prompt) // 2, len(prompt))])]
        params = replace(_SAMPLED, max_tokens=rng.randint(2, _OUTPUT), logprobs=None)
        return shared + self._text(rng.randint(1, _REPETITIVE)), params

    def _picture(self) -> Picture:
        pixels = self._random.randbytes(3 * math.prod(_IMAGE_SIZE))
        return Picture(
            pixels[:32], partial(Image.frombytes, "RGB", _IMAGE_SIZE, pixels), "messages"
        )

    def _text(self, tokens: int) -> list[int]:
        words = self._random.choices(_WORDS.split(), k=tokens)
        return self._tokenizer.encode(" ".join(words))[:tokens]
