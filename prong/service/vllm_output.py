"""`OUTPUT_FORMAT=worker-vllm`: a native chunk in the shape that worker-vllm's clients read."""

from typing import Any

from prong.service import payload
from prong.service.choices import Choice

_SLOT_BYTES = len('{"index": 1023, "text": "", "finish_reason": null, "tokens": []}, ')
_USAGE_BYTES = 100


class VllmWrapper:
    """Puts one job's chunks in worker-vllm's shape, with `usage` as a running total."""

    def __init__(self, n: int) -> None:
        self._output_tokens = [0] * n
        # How large a native chunk may be. Wrapping repeats its text.
        self.room = (payload.CHUNK_ROOM - n * _SLOT_BYTES - _USAGE_BYTES) // 2

    def wrap(self, choices: list[Choice]) -> dict[str, Any]:
        slots: list[dict[str, Any]] = [
            {"index": index, "text": "", "finish_reason": None, "tokens": []}
            for index in range(len(self._output_tokens))
        ]
        for choice in choices:
            slots[choice["index"]] = {**choice, "tokens": [choice["text"]]}
            self._output_tokens[choice["index"]] = choice["usage"]["output"]
        usage = {"input": choices[0]["usage"]["input"], "output": sum(self._output_tokens)}
        return {"choices": slots, "usage": usage}
