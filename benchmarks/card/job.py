"""The child process that gives `python handler.py` one job, and checks the answer's form."""

import subprocess
import sys

import orjson

from benchmarks.card.watch import ending
from benchmarks.protocol import Figures, announce, report

# The third step of a size is the first that only replays a graph.
_CHOICES, _TOKENS = 3, 8
_SAMPLING = {"n": _CHOICES, "temperature": 0.85, "top_k": 40, "seed": 1, "logprobs": 0}
_JOB = {"prompt": "Name a colour.", "max_tokens": _TOKENS, "ignore_eos": True, **_SAMPLING}
# What stands for a logprob that is not finite.
_NO_LOGPROB = -9999


def main() -> None:
    announce("job")
    job = orjson.dumps({"input": _JOB}).decode()
    command = [sys.executable, "handler.py", "--test_input", job]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    if done.returncode:
        report("job", {"problem": f"handler.py {ending(done.returncode)}"})
    else:
        report("job", verdict(orjson.loads(done.stdout)["output"][0]))


def verdict(choices: list[Figures]) -> Figures:
    """Random weights have no right answer, but a kernel that fails mostly leaves NaN."""
    logprobs = [token["logprob"] for choice in choices for token in choice["logprobs"]]
    if len(logprobs) != _CHOICES * _TOKENS:
        return {"problem": f"gave {len(logprobs)} tokens, not {_CHOICES * _TOKENS}"}
    if not all(isinstance(each, int | float) and _NO_LOGPROB < each <= 0 for each in logprobs):
        return {"problem": "gave logprobs that are not finite"}
    return {"tokens": len(logprobs)}


if __name__ == "__main__":
    main()
