"""The command line of `python handler.py`, `python -m prong` and `prong`."""

import argparse
import gc
import os
import signal
import sys

from prong.config.logs import configure_logging
from prong.engine.errors import StartupError
from prong.service.watchdog import exit_now

_DESCRIPTION = """\
An LLM worker for RunPod. On the platform it takes jobs from the queue. Anywhere else it runs
one job, from --test_input or from test_input.json, and prints the answer as JSON.
`serve` runs an OpenAI-compatible HTTP server instead. `check` tries, on this device and model,
the promise that a job's answer does not depend on how it is scheduled. `plan` says, with no GPU
and no weights, whether a model fits a card, with what context and how many jobs."""

_EPILOG = """\
Settings are environment variables: MODEL_NAME (a Hugging Face id or a folder), DEVICE, DTYPE,
MAX_MODEL_LEN and the others in docs/settings.md; for `serve`, also HOST, PORT and API_KEY.

examples:
  PORT=8000 %(prog)s serve
  %(prog)s plan Qwen/Qwen3-32B-AWQ --gpu 24
  %(prog)s --test_input '{"input": {"prompt": "Name a colour:", "n": 3, "max_tokens": 8}}'"""


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if (arguments.command == "plan") != bool(arguments.gpu):
        parser.error("plan and --gpu go together")
    if arguments.model and arguments.command != "plan":
        parser.error("only plan takes a model; set MODEL_NAME")
    configure_logging()
    # pydantic would search every installed package for them, and show them each job.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    has_queue = "RUNPOD_WEBHOOK_GET_JOB" in os.environ
    # The imports wait until here, so that --help is instant.
    if arguments.test_input is not None or not (
        arguments.command or has_queue or arguments.rp_serve_api
    ):
        from prong.worker.local import run_local

        sys.exit(run_local(arguments.test_input))

    if arguments.command not in ("check", "plan"):
        # Until jobs are taken there is nothing to finish. A container's first process ignores
        # any signal that it has no handler for.
        signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
        signal.signal(signal.SIGINT, lambda number, _: exit_now(128 + number))
        # Imports make no garbage. Loading the engine turns it on again.
        gc.disable()

    from prong.config.settings import Settings

    try:
        if arguments.command == "serve":
            from prong.server.serve import run_server

            run_server(Settings.read(), on_platform=bool(os.getenv("RUNPOD_ENDPOINT_ID")))
        elif arguments.command == "check":
            from prong.check.command import run_check

            sys.exit(run_check(Settings.read().engine_config(on_platform=False)))
        elif arguments.command == "plan":
            from prong.plan import run_plan

            settings = Settings.read(**{"MODEL_NAME": arguments.model} if arguments.model else {})
            sys.exit(run_plan(settings.engine_config(on_platform=True), arguments.gpu))
        else:
            from prong.worker.run import run_worker

            run_worker(Settings.read(), through_queue=not arguments.rp_serve_api)
    except StartupError as error:
        sys.exit(f"Cannot start: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prong",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("command", nargs="?", choices=["serve", "check", "plan"], help="see above")
    parser.add_argument("model", nargs="?", help="for plan, in place of MODEL_NAME")
    parser.add_argument("--gpu", metavar="SIZE", help="for plan: 24 (GB, as sold), or 22GiB")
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
