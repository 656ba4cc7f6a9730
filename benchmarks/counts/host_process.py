"""The process whose CPU time `benchmarks.counts.host` takes, of whichever commit is on its path.

It is a worker or a server that prints its CPU time on SIGUSR1. With `handler`, it calls that.
"""

import asyncio
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import orjson

from benchmarks.host_only import StandIns
from prong import cli
from prong.engine.config import EngineConfig
from prong.handler import Handler, make_handler


async def _tokens(handler: Handler, jobs: list[Any], concurrency: int) -> int:
    slots = asyncio.Semaphore(concurrency)

    async def send(job: Any) -> int:
        counts = {}
        async with slots:
            async for chunk in handler({"input": job}):
                if isinstance(chunk, dict):
                    sys.exit(f"A job failed: {chunk['error']}")
                for choice in chunk:
                    counts[choice["index"]] = choice["usage"]
        return sum(usage["output"] for usage in counts.values())

    return sum(await asyncio.gather(*map(send, jobs)))


def _call_the_handler(stand_ins: StandIns) -> None:
    """For each line of its input, which lists jobs and how many run at once, prints their cost."""
    is_early = Path(cli.__file__).with_name("startup.py").exists()
    startup = import_module("prong.startup" if is_early else "prong.service.startup")
    sizes = ("kv_cache_tokens", "max_num_batched_tokens")
    options: dict[str, Any] = {name: int(os.environ[name.upper()]) for name in sizes}
    config = EngineConfig(os.environ["MODEL_NAME"], device="cpu", **options)
    handler = make_handler(startup.start_engine(config))
    with asyncio.Runner() as loop:
        for line in sys.stdin:
            jobs, concurrency = orjson.loads(line)
            began = stand_ins.host_seconds()
            tokens = loop.run(_tokens(handler, jobs, concurrency))
            print("COST", stand_ins.host_seconds() - began, tokens, flush=True)


def main() -> None:
    stand_ins = StandIns()
    if sys.argv[1:] == ["handler"]:
        return _call_the_handler(stand_ins)
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"CPU %f\n" % stand_ins.host_seconds()))
    cli.main()


if __name__ == "__main__":
    main()
