"""A stand-in engine that does what its prompt says, to test RunPod's side with no model.

Run as a module, it is the real worker around that engine.
"""

import asyncio
import math
import os
import time
from types import SimpleNamespace

from prong import cli, limits, startup
from prong.engine.errors import EngineStoppedError
from prong.engine.request import ChoiceDelta, TokenLogprob

COMMAND = ("-m", "tests.front.scripted")


class ScriptedEngine:
    max_model_len = 4096
    device_type = "cpu"
    tokenizer = SimpleNamespace(
        encode=lambda text: list(text.encode()),
        token_text=chr,
        token_bytes=lambda token: bytes([token]),
        max_token_chars=2,
        chat_template=None,
        render_chat=lambda *_, **__: "",
        special_ids=frozenset(),
    )

    def __init__(self, _config=None):
        print("loading", flush=True)
        # Loading lasts until this file exists.
        while not os.path.exists(os.environ.get("SCRIPTED_GATE", "/")):
            time.sleep(0.01)
        self.failure = None
        self.stalled = False
        self.replies = []

    def prepare(self, prompt, params):
        return SimpleNamespace(prompt=prompt, params=params, seed=7, max_tokens=params.max_tokens)

    def submit(self, request, stream):
        self.replies.append(_Reply(self, request, stream))
        return self.replies[-1]

    def stalled_for(self):
        return math.inf if self.stalled else 0.0

    def close(self):
        print("engine closed", flush=True)


class _Reply:
    """Says "x" until max_tokens. Prompts that begin "slow" take 10 ms a token."""

    def __init__(self, engine, request, stream):
        self._engine, self._params, self._stream = engine, request.params, stream
        self._script = bytes(request.prompt).decode()
        self._started = time.monotonic()
        self.aborted = False
        print(f"submitted {self._script} at {self._started}", flush=True)

    async def rest(self, seconds):
        await asyncio.sleep(seconds)

    def abort(self):
        if not self.aborted:
            print(f"aborted {self._script}", flush=True)
        self.aborted = True

    async def __aiter__(self):
        if self._script.startswith("raise"):
            raise KeyError(self._script)
        if self._script == "die":
            self._engine.failure = "it died"
        self._engine.stalled |= self._script == "stall"
        sent, total = 0, self._params.max_tokens
        while sent < total:
            if self._engine.failure:
                raise EngineStoppedError(self._engine.failure)
            made = total
            if self._script.startswith("slow"):
                made = min(total, 1 + int((time.monotonic() - self._started) / 0.01))
            if self._engine.stalled or made == sent or (made < total and not self._stream):
                await asyncio.sleep(0.005)
                continue
            yield [self._delta(index, made - sent, made) for index in range(self._params.n)]
            sent = made

    def _delta(self, index, count, made):
        top = self._params.logprobs
        row = TokenLogprob(120, -1e-7, ((121, -math.inf),) * (top or 0))
        return ChoiceDelta(
            index,
            "x" * count,
            [120] * count,
            made,
            logprobs=None if top is None else [row] * count,
            finish_reason="length" if made == self._params.max_tokens else None,
        )


if __name__ == "__main__":
    startup.start_engine = ScriptedEngine
    limits.MAX_OPEN_CALLS = int(os.environ.get("SCRIPTED_OPEN_CALLS", limits.MAX_OPEN_CALLS))
    cli.main()
