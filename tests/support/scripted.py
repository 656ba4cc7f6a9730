"""A stand-in engine that does what its prompt says, to test RunPod's side with no model.

Run as a module, it is the real worker around that engine.
"""

import asyncio
import importlib
import json
import math
import os
import time
from types import SimpleNamespace

from prong import cli
from prong.engine.config import EngineConfig
from prong.engine.errors import EngineStoppedError
from prong.engine.logprobs import ENTRY, Logprobs
from prong.engine.request import ChoiceDelta
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.stats import EngineStats
from prong.service import startup

COMMAND = ("-m", "tests.support.scripted")


class ScriptedEngine:
    max_model_len = 4096
    device_type = "cpu"
    vision = None
    tokenizer = SimpleNamespace(
        encode_runs=lambda text, *_, **__: [list(text.encode())],
        token_text=chr,
        token_bytes=lambda token: bytes([token]),
        max_token_chars=2,
        chat_template=None,
        render_chat=lambda *_, **__: "",
        special_ids=frozenset(),
    )

    def __init__(self, config=None):
        self.config = config or EngineConfig("scripted")
        print("loading", flush=True)
        # Loading lasts until this file exists.
        while not os.path.exists(os.environ.get("SCRIPTED_GATE", "/")):
            time.sleep(0.01)
        self.failure = None
        self.stalled = False
        self.replies = []

    def prepare(self, prompts, params, tick):
        shared = {"params": params, "seed": 7, "max_tokens": params.max_tokens, "check": None}
        return [SimpleNamespace(prompt=Prompt(prompt), **shared) for prompt in prompts]

    def submit(self, requests, stream, limits):
        self.replies.append(_Reply(self, requests[-1], stream))
        return self.replies[-1]

    def stats(self):
        """Has room for any number of jobs, unless one's prompt ends in "waiting"."""
        self.replies = [reply for reply in self.replies if not reply.aborted]
        waiting = sum(reply.script.endswith("waiting") for reply in self.replies)
        return EngineStats(
            running_jobs=len(self.replies) - waiting,
            waiting_jobs=waiting,
            arriving_jobs=0,
            free_rows=1000,
            free_share=1.0,
            generated_tokens=0,
        )

    def stalled_for(self):
        return math.inf if self.stalled else 0.0

    def close(self):
        print("engine closed", flush=True)


class _Reply:
    """Says "x" until max_tokens. Prompts that begin "slow" take 10 ms a token."""

    def __init__(self, engine, request, stream):
        self._engine, self._params, self._stream = engine, request.params, stream
        self.script = bytes(request.prompt.token_ids).decode()
        self._started = time.monotonic()
        self.aborted, self.interval_s = False, 0
        print(f"submitted {self.script} at {self._started}", flush=True)

    def abort(self):
        if not self.aborted:
            print(f"aborted {self.script}", flush=True)
        self.aborted = True

    async def __aiter__(self):
        if self.script.startswith("raise"):
            raise KeyError(self.script)
        if self.script == "die":
            self._engine.failure = "it died"
        self._engine.stalled |= self.script == "stall"
        sent, total = 0, self._params.max_tokens
        while sent < total:
            if self._engine.failure:
                raise EngineStoppedError(self._engine.failure)
            made = total
            if self.script.startswith("slow"):
                made = min(total, 1 + int((time.monotonic() - self._started) / 0.01))
            if self._engine.stalled or made == sent or (made < total and not self._stream):
                await asyncio.sleep(0.005)
                continue
            yield [self._delta(index, made - sent, made) for index in range(self._params.n)]
            sent = made
            await asyncio.sleep(self.interval_s * (sent < total))

    def _delta(self, index, count, made):
        top = self._params.logprobs
        row = bytearray(ENTRY.pack(120, -1e-7) + ENTRY.pack(121, -math.inf) * (top or 0))
        return ChoiceDelta(
            index,
            "x" * count,
            [120] * count,
            made,
            logprobs=None if top is None else Logprobs(top, row * count),
            finish_reason="length" if made == self._params.max_tokens else None,
        )


if __name__ == "__main__":
    startup.start_engine = lambda config, **_: ScriptedEngine(config)
    # Shorter waits and smaller limits, as {"module.NAME": value}.
    for path, value in json.loads(os.environ.get("SCRIPTED_CONSTANTS", "{}")).items():
        module, name = path.rsplit(".", 1)
        constants = vars(importlib.import_module(f"prong.{module}"))
        assert name in constants
        constants[name] = value
    cli.main()
