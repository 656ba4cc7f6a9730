"""How often a trained head is right, which a random one cannot show."""

import argparse

DRAFT_LENGTH = 3
# Tokens a step. vLLM's tests hold RedHatAI/Qwen3-8B-speculator.eagle3 to this on MT-Bench.
PUBLISHED_ACCEPTANCE = 2.26


def add_acceptance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--acceptance",
        type=_tokens_a_step,
        default=PUBLISHED_ACCEPTANCE,
        metavar="TOKENS",
        help=f"a trained head's tokens a step, with drafts of {DRAFT_LENGTH} (%(default)s)",
    )


def _tokens_a_step(text: str) -> float:
    if not 1 <= float(text) <= DRAFT_LENGTH + 1:
        raise argparse.ArgumentTypeError(f"should be from 1 to {DRAFT_LENGTH + 1}")
    return float(text)
