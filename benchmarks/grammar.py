"""What a JSON schema costs its own job, and the plain jobs that run beside it."""

from functools import partial
from statistics import mean

from benchmarks.client import Client
from benchmarks.comparison import best_of, print_results, read_arguments
from benchmarks.prompts import PROMPTS

_NEIGHBOURS = 7
_ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "shelf": {"type": "string", "pattern": "^[A-D][0-9]$"},
        "stock": {"type": "integer", "minimum": 0},
    },
    "required": ["name", "shelf", "stock"],
    "additionalProperties": False,
}


def main() -> None:
    arguments = read_arguments(__doc__, tokens=64)
    plain = {
        "prompt": PROMPTS["extraction"][1],
        "apply_chat_template": True,
        "max_tokens": arguments.tokens,
        "ignore_eos": True,
        "seed": 0,
    }
    # The array cannot close in time, so both kinds of job write the same number of tokens.
    schema = {"type": "array", "items": _ITEM, "minItems": arguments.tokens}
    constrained = plain | {"structured_outputs": {"json": schema}}
    neighbours = [plain | {"seed": seed + 1} for seed in range(_NEIGHBOURS)]

    with Client(speculation=False) as client:
        # From here on the prompt is cached, so what is compared is decoding alone.
        client.run([plain])
        first, again = (client.run([constrained | {"max_tokens": 1}])[0] for _ in range(2))
        cases = {"first_compile": {"seconds": first.seconds - again.seconds}}
        for name, others in {"own_job": [], "neighbours": neighbours}.items():
            rivals = {
                "without": partial(client.run, [plain, *others]),
                "with": partial(client.run, [constrained, *others]),
            }
            runs = [timed.value for timed in best_of(arguments.repeats, rivals).values()]
            watched = slice(1, None) if others else slice(1)
            free, bound = (mean(answer.seconds for answer in run[watched]) for run in runs)
            cases[name] = {
                "seconds_without": free,
                "seconds_with": bound,
                "percent_slower": 100 * (bound / free - 1),
                "same_length": all(a.tokens == arguments.tokens for run in runs for a in run),
            }
        print_results(client, arguments, cases)


if __name__ == "__main__":
    main()
