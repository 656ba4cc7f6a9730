"""Sends mixed jobs through two real workers on one loopback queue, and checks how they end.

Some posts are slow, refused or hung, and some lose their acknowledgement. Some jobs are cancelled,
and halfway one worker is killed, its jobs requeued and another started. Exits 1 if a job is lost,
ends twice, changes its answer, succeeds with a hole or a repeat in its stream, or fails for no
reason, or if the other worker's memory grows.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import loopback
from benchmarks.loopback import Fate, LoopbackQueue, QueuedJob
from benchmarks.protocol import Figures, as_json
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model

_TOY = replace(SHAPES["tiny"], vocab=512)
_HANDLER = Path(__file__).parents[1] / "handler.py"
_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
_KINDS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"n": 3, "top_p": 0.9, "presence_penalty": 0.5},
    {"n": 2, "best_of": 4},
    {"n": 2, "beam_width": 3},
    {"logprobs": 2, "stop": ["ab", "e"]},
    {"structured_outputs": {"regex": "[a-f ]{3,30}"}},
    {"structured_outputs": {"choice": ["red", "green", "grey"]}},
    # Refused: the first by the front, the second by the engine.
    {"top_p": 2},
    {"logit_bias": {str(2**30): 1}},
]
_REFUSED_FIELDS = ("top_p:", "logit_bias:")
_UNDELIVERED = "could not be delivered"
# A job must come through the first of these. After one of the second, it may fail.
_HARMLESS = [loopback.THROTTLED, loopback.UNAVAILABLE]
_HARMFUL = [
    loopback.REFUSED,
    loopback.BROKEN,
    loopback.DROPPED,
    loopback.HUNG,
    loopback.STORED_THEN_DROPPED,
    loopback.STORED_THEN_HUNG,
    loopback.STORED_THEN_BAD_GATEWAY,
]
_OPEN_JOBS = 96
# Between the first third's end, when caches are full, and the run's.
_MOST_GROWTH = 0.05


class _Soak:
    def __init__(self, queue: LoopbackQueue, count: int) -> None:
        self._queue, self._random = queue, random.Random(0)
        # Each comes about ten times, so that answers can be compared.
        self._inputs = [self._input(number) for number in range(max(count // 10, len(_KINDS)))]
        self._numbers: dict[str, int] = {}
        self._to_cancel: set[str] = set()
        # The kind of post that is to go wrong for a job, and how.
        self._mishaps: dict[str, tuple[str, Fate]] = {}
        self._open: list[QueuedJob] = []

    def advance(self, sent: int) -> None:
        """Returns once that many jobs have been sent."""
        while len(self._numbers) < sent:
            self._queue.wait(lambda: self._count_open() < _OPEN_JOBS)
            self._send()

    def finish(self) -> None:
        with suppress(TimeoutError):
            self._queue.wait(lambda: not self._count_open())

    def tally(self) -> Figures:
        counts: Counter[str] = Counter(lost=0, ended_twice=0, wrong=0, holed_or_repeated=0)
        answers: dict[int, Any] = {}
        # Those that ran once come first, and set what the requeued must say.
        for job in sorted(self._queue.jobs.values(), key=lambda job: job.requeues):
            counts["requeued"] += job.requeues
            kind, fate = self._mishaps.get(job.id, ("", loopback.ACCEPTED))
            # A result whose acknowledgement was lost is sent again, unchanged.
            repeats = int(kind == "job-done" and fate.is_stored)
            counts["ended_twice"] += job.results[1:] not in ([], job.results[:1] * repeats)
            if job.is_cancelled or not job.results:
                counts["cancelled" if job.is_cancelled else "lost"] += 1
            elif (error := job.results[0].get("error")) is not None:
                if _UNDELIVERED in error and fate in _HARMFUL:
                    counts["undelivered"] += 1
                else:
                    counts["refused" if error.startswith(_REFUSED_FIELDS) else "wrong"] += 1
            elif job.results[0]["output"] != job.chunks:
                counts["holed_or_repeated"] += 1
            else:
                answer = _joined(job.chunks)
                is_same = answers.setdefault(self._numbers[job.id], answer) == answer
                counts["answered" if is_same else "wrong"] += 1
        return dict(counts)

    def _input(self, number: int) -> dict[str, Any]:
        rng = self._random
        text = " ".join(rng.choices(["the", "old", "river", "ran", "north"], k=rng.randint(1, 12)))
        chat = {"messages": [{"role": "user", "content": text}]}
        fields = {"seed": number, "max_tokens": rng.randint(1, 12), "return_token_ids": True}
        source: dict[str, Any] = chat if rng.random() < 0.5 else {"prompt": text}
        return source | fields | _KINDS[number % len(_KINDS)]

    def _send(self) -> None:
        rng = self._random
        number = rng.randrange(len(self._inputs))
        kind = rng.choice(["job-stream", "job-done"])
        fate = rng.choice(_HARMLESS + _HARMFUL) if rng.random() < 0.1 else loopback.ACCEPTED
        earlier = [loopback.ACCEPTED] * rng.randrange(3) if kind == "job-stream" else []
        job = self._queue.submit(
            self._inputs[number] | {"stream": rng.random() < 0.5},
            post_delay_s=0.2 if rng.random() < 0.05 else 0.0,
            fates={kind: [*earlier, fate]},
        )
        self._numbers[job.id], self._mishaps[job.id] = number, (kind, fate)
        self._open.append(job)
        if rng.random() < 0.03:
            self._to_cancel.add(job.id)

    def _count_open(self) -> int:
        """Also cancels the chosen jobs, each once a worker has it."""
        for job in self._open:
            if job.id in self._to_cancel and job.worker and not job.results:
                self._queue.cancel(job)
        self._open = [job for job in self._open if not (job.results or job.is_cancelled)]
        return len(self._open)


def _joined(chunks: list[Any]) -> dict[int, Any]:
    joined: dict[int, Any] = {}
    for entry in (entry for chunk in chunks for entry in chunk):
        text, ids, _ = joined.get(entry["index"], ("", [], None))
        ending = entry["finish_reason"]
        joined[entry["index"]] = text + entry["text"], ids + entry["token_ids"], ending
    return joined


def _start_worker(stack: ExitStack, queue: LoopbackQueue, name: str, model: str) -> psutil.Popen:
    settings = {
        "MODEL_NAME": model,
        "CUSTOM_CHAT_TEMPLATE": _TEMPLATE,
        "KV_CACHE_TOKENS": "4096",
        "MAX_CONCURRENCY": str(_OPEN_JOBS // 2),
        "OUTPUT_FORMAT": "native",
        "RUNPOD_LOG_LEVEL": "ERROR",
    }
    worker = psutil.Popen(
        [sys.executable, _HANDLER],
        env=os.environ | settings | queue.environment(name),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    stack.callback(_kill, worker)
    return worker


def _kill(worker: psutil.Popen) -> None:
    if worker.returncode is None:
        # The whole group, for the SDK's heartbeat process.
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def _megabytes(worker: psutil.Popen) -> int:
    return int(sum(each.memory_info().rss for each in [worker, *worker.children()])) >> 20


def soak(model: str, count: int) -> Figures:
    began, memory = time.monotonic(), []
    with LoopbackQueue() as queue, ExitStack() as stack:
        survivor, victim = (_start_worker(stack, queue, name, model) for name in ("w1", "w2"))
        run = _Soak(queue, count)
        for tenth in range(1, 11):
            run.advance(count * tenth // 10)
            memory.append(_megabytes(survivor))
            if tenth == 5:
                _kill(victim)
                queue.requeue("w2")
                _start_worker(stack, queue, "w3", model)
        run.finish()
        # SIGTERM lets any second result arrive.
        survivor.terminate()
        figures = {"exit_status": survivor.wait(loopback.TIMEOUT_S)} | run.tally()
    growth = memory[-1] / memory[2] - 1
    seconds = round(time.monotonic() - began)
    return figures | {"megabytes": memory, "growth": round(growth, 3), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("model", nargs="?", help="a Hugging Face id or a folder (a tiny model)")
    parser.add_argument("--jobs", type=int, default=10_000, help="default: %(default)s")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model:
            write_model(_TOY, Path(folder))
        figures = soak(arguments.model or folder, arguments.jobs)
    sys.stdout.buffer.write(as_json(figures))
    faults = ("lost", "ended_twice", "wrong", "holed_or_repeated", "exit_status")
    sys.exit(any(figures[key] for key in faults) or figures["growth"] > _MOST_GROWTH)


if __name__ == "__main__":
    main()
