"""The command line of `python handler.py`, `python -m prong` and `prong`.

Every import waits in a function, so that Ctrl-C is handled before any, and --help is instant.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prong.arguments import Arguments


def main() -> None:
    _exit_on_signals(sigterm_status=128 + signal.SIGTERM)
    try:
        sys.exit(_run())
    except KeyboardInterrupt:
        # An event loop that has handled signals leaves Python's own handler behind it.
        _exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, lambda number, _: _exit(128 + number))


def _run() -> int | str:
    """The exit status, or the line that says why the command cannot run."""
    from prong.arguments import parse_arguments

    arguments = parse_arguments(sys.argv[1:])

    from prong.config.logs import configure_logging
    from prong.engine.errors import StartupError

    configure_logging()
    # pydantic would search every installed package for them, and show them each job.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        return _run_command(arguments.command or _usual_command(), arguments)
    except StartupError as error:
        return f"Cannot start: {error}"


def _usual_command() -> str:
    if "RUNPOD_WEBHOOK_GET_JOB" in os.environ:
        return "queue"
    # An endpoint with no queue has a load balancer.
    return "serve" if _is_on_endpoint() else "job"


def _is_on_endpoint() -> bool:
    # A caller's machine may have the first, and a pod has the second.
    return bool(os.getenv("RUNPOD_ENDPOINT_ID") and os.getenv("RUNPOD_POD_ID"))


def _run_command(command: str, arguments: Arguments) -> int | str:
    if command == "job":
        from prong.worker.local import run_local

        return run_local(arguments.test_input)
    if command in ("queue", "test server", "serve"):
        # Until jobs are taken there is nothing to finish.
        _exit_on_signals(sigterm_status=0)
        # Imports make no garbage. Loading the engine turns it on again.
        gc.disable()

    from prong.config.settings import Settings

    settings = Settings.read(arguments.settings)
    if command == "check":
        from prong.check.command import run_check

        return run_check(settings.engine_config(on_platform=False))
    if command == "plan":
        from prong.plan import run_plan

        return run_plan(settings.engine_config(on_platform=True), arguments.gpu)
    if command == "batch":
        from prong.batch.command import run_batch

        return run_batch(settings, arguments.input, arguments.output)
    if command == "serve":
        from prong.server.serve import run_server

        run_server(settings, on_platform=_is_on_endpoint())
    else:
        from prong.worker.run import run_worker

        run_worker(settings, through_queue=command == "queue")
    return 0


def _exit_on_signals(sigterm_status: int) -> None:
    """A container's first process ignores any signal that it has no handler for."""
    signal.signal(signal.SIGINT, lambda number, _: _exit(128 + number))
    signal.signal(signal.SIGTERM, lambda *_: _exit(sigterm_status))


def _exit(status: int) -> None:
    # A signal may come in the middle of any import. Without this module, there is no heartbeat.
    getattr(sys.modules.get("prong.service.watchdog"), "exit_now", os._exit)(status)
