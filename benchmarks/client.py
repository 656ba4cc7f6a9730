"""Sends jobs through the handler, as RunPod's SDK would."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from benchmarks.protocol import Trace
from benchmarks.workloads import Job
from prong.config.settings import Settings
from prong.handler import make_handler
from prong.service.choices import Choice
from prong.service.startup import start_engine


@dataclass
class Answer(Trace):
    # Each choice's last entry, which is all of it unless the job streams.
    choices: dict[int, Choice] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0]


class Client:
    """The engine has the environment's settings, but for `options`."""

    def __init__(self, **options: Any) -> None:
        self.config = replace(Settings.read().engine_config(on_platform=False), **options)
        self.engine = start_engine(self.config)
        self._handler = make_handler(self.engine)
        self._loop = asyncio.Runner()

    def run(self, jobs: Sequence[Job], concurrency: int | None = None) -> list[Answer]:
        """All at once, or with a new job sent whenever one of `concurrency` ends."""
        return self._loop.run(self._send_all(jobs, concurrency or len(jobs)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.close()
        self.engine.close()

    async def _send_all(self, jobs: Sequence[Job], concurrency: int) -> list[Answer]:
        slots = asyncio.Semaphore(concurrency)
        return await asyncio.gather(*(self._send(job, slots) for job in jobs))

    async def _send(self, job: Job, slots: asyncio.Semaphore) -> Answer:
        async with slots:
            answer = Answer()
            async for chunk in self._handler({"input": job}):
                answer.chunk_arrived()
                if isinstance(chunk, dict):
                    raise RuntimeError(f"a job failed: {chunk['error']}")
                answer.choices.update((choice["index"], choice) for choice in chunk)
        answer.tokens = sum(choice["usage"]["output"] for choice in answer.choices.values())
        return answer
