"""The commands and their arguments."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from prong import __version__

_DESCRIPTION = """\
An LLM worker for RunPod. With no command, it serves the endpoint that it runs on, by its queue or
by HTTP. Anywhere else it runs one job, from --test_input or from test_input.json, and prints the
answer as JSON."""

_SETTINGS = """\
Settings are environment variables: MODEL_NAME (a Hugging Face id or a folder), DEVICE, DTYPE,
MAX_MODEL_LEN and the others in docs/settings.md. After a command's own arguments, each can also be
an option, as in --max-model-len 4096."""

_EXAMPLES = """

examples:
  %(prog)s serve Qwen/Qwen3-0.6B --port 8000
  %(prog)s plan Qwen/Qwen3-32B-AWQ --gpu 24
  %(prog)s batch jobs.jsonl results.jsonl --model Qwen/Qwen3-0.6B
  %(prog)s --test_input '{"input": {"prompt": "Name a colour:", "n": 3, "max_tokens": 8}}'"""

_MODEL = "a Hugging Face id or a folder (MODEL_NAME)"


class Arguments(argparse.Namespace):
    """What was asked for. `settings` are the words that set settings, as vLLM's options."""

    command: str | None
    settings: list[str]
    test_input: str | None
    input: Path
    output: Path
    gpu: str


def parse_arguments(words: Sequence[str]) -> Arguments:
    """Exits for --help, --version or a mistake."""
    parser = _parser()
    # The parser cannot know how many values a setting takes, so it gets only what comes before one.
    # It would take an option with a space in it for a model.
    spaceless = [word.replace(" ", "_") for word in words]
    first, unknown = parser.parse_known_args(spaceless)
    options = [word for word in unknown if word.startswith("-")] if first.command else []
    end = spaceless.index(options[0]) if options else len(words)
    arguments = parser.parse_args(words[:end], Arguments())
    named = {name: getattr(arguments, name, None) for name in ("model", "host", "port")}
    arguments.settings = [f"--{name}={value}" for name, value in named.items() if value is not None]
    arguments.settings += words[end:]
    if arguments.test_input is not None or arguments.rp_serve_api:
        if arguments.command:
            parser.error(f"{arguments.command} is not allowed with --test_input or --rp_serve_api")
        arguments.command = "test server" if arguments.rp_serve_api else "job"
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prong",
        description=_DESCRIPTION,
        epilog=_SETTINGS + _EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_SETTINGS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    serve = command("serve", "run an OpenAI-compatible HTTP server")
    serve.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL)
    serve.add_argument("--host", help="the address to listen on (HOST, or 127.0.0.1)")
    serve.add_argument("--port", metavar="N", help="the port (PORT, or 8000); 0 picks a free one")

    batch = command("batch", "run a file of jobs, or resume it")
    batch.add_argument("input", type=Path, metavar="IN.jsonl", help="a job on each line")
    batch.add_argument("output", type=Path, metavar="OUT.jsonl", help="gets a result for each")
    batch.add_argument("--model", help=_MODEL)

    check = command("check", "try the promise that no answer depends on how it is scheduled")
    check.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL)

    plan = command("plan", "say from its config whether a model fits a card, and how well")
    plan.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL)
    plan.add_argument("--gpu", required=True, metavar="SIZE", help="24 (GB, as sold), or 22GiB")

    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--test_input", metavar="JOB", help="run this job, given as JSON")
    mode.add_argument("--rp_serve_api", action="store_true", help="start the SDK's test server")
    sdk = parser.add_argument_group("read by RunPod's SDK")
    sdk.add_argument("--rp_api_host", metavar="HOST", help="the test server's host (localhost)")
    sdk.add_argument("--rp_api_port", metavar="PORT", type=int, help="its port (8000)")
    sdk.add_argument("--rp_api_concurrency", type=int, choices=[1], help="its processes")
    sdk.add_argument(
        "--rp_log_level",
        type=str.upper,
        choices=["ERROR", "WARN", "INFO", "DEBUG"],
        help="INFO by default; at DEBUG, the test server logs every answer",
    )
    return parser
