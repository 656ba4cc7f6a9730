"""One job off the platform. The SDK's own local run never iterates a streaming handler."""

import asyncio
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import orjson

from prong.config.settings import Settings
from prong.engine.errors import RequestError, StartupError, error_line
from prong.handler import Handler, is_failure, make_handler, read_job
from prong.jobs.json_reading import read_json
from prong.service.startup import start_engine

_JOB_FILE = Path("test_input.json")


def run_local(job_text: str | None) -> int:
    """Prints one JSON document and returns the exit status."""
    # Whatever a library or a logits processor prints must not spoil that document.
    with redirect_stdout(sys.stderr):
        try:
            result = _result(read_envelope(job_text))
        except StartupError as error:
            result = {"error": str(error)}
        except RequestError as error:
            result = {"error": error_line(error)}
    sys.stdout.buffer.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
    return int("error" in result)


def read_envelope(job_text: str | None) -> Any:
    if job_text is not None:
        return read_json(os.fsencode(job_text), "--test_input")
    try:
        return read_json(_JOB_FILE.read_bytes(), str(_JOB_FILE))
    except OSError as error:
        problem = f"{error.strerror}; put a job there, or pass one with --test_input"
        raise RequestError(str(_JOB_FILE), problem) from None


def _result(envelope: Any) -> dict[str, Any]:
    settings = Settings.read()
    # A bad job is refused before anything is loaded.
    read_job(envelope, settings.output_format)
    with start_engine(settings.engine_config(on_platform=False)) as engine:
        return asyncio.run(job_result(make_handler(engine, settings.serving()), envelope))


async def job_result(handler: Handler, envelope: Any) -> dict[str, Any]:
    """A job's `output` or its `error`, as RunPod gives them to its caller."""
    chunks = [chunk async for chunk in handler(envelope)]
    return chunks[-1] if is_failure(chunks[-1]) else {"output": chunks}
