"""All that touches RunPod's SDK. It leans on the SDK's internals, so its version is pinned.

The SDK gives the heartbeat, the addresses, the credentials and the test server. Its job loop is
replaced: that one sleeps between jobs, and lets a job succeed whose posts were lost or repeated.
"""

import asyncio
import logging
from collections.abc import Callable
from types import SimpleNamespace

from prong.handler import Handler
from prong.service.deferred_imports import deferring
from prong.serving import OutputFormat
from prong.worker.dispatcher import Dispatcher
from prong.worker.intake import Intake
from prong.worker.queue_client import QueueClient, QueueUrls

# Its command line needs the first two. The debugger times the processor for a second on import.
with deferring("paramiko", "tomlkit", "runpod.serverless.utils.rp_debugger"):
    import runpod
    from runpod.http_client import AsyncClientSession
    from runpod.serverless.modules import rp_http, rp_job, rp_scale
    from runpod.serverless.modules.rp_logger import RunPodLogger
    from runpod.serverless.modules.worker_state import JobsProgress


_LEVELS = {logging.INFO: "INFO", logging.WARNING: "WARN", logging.ERROR: "ERROR"}


def _log_job(level: int, job_id: str, line: str) -> None:
    RunPodLogger().log(line, _LEVELS[level], job_id)


def run(
    handler: Handler,
    intake: Intake,
    find_fault: Callable[[], str | None],
    output_format: OutputFormat,
) -> None:
    """Takes jobs until SIGTERM has let the running ones finish, or a fault has failed them."""

    async def dispatch() -> None:
        urls = QueueUrls(
            take=rp_job._job_get_url,
            stops=rp_job._job_stop_url(),
            chunk=f"{rp_http.JOB_STREAM_URL}&isStream=false",
            result=f"{rp_http.JOB_DONE_URL}&isStream=true",
        )
        async with AsyncClientSession() as session:
            client = QueueClient(session, urls)
            dispatcher = Dispatcher(
                client, handler, intake, JobsProgress(), _log_job, output_format
            )
            await dispatcher.run(find_fault)

    rp_scale.JobScaler = lambda _config: SimpleNamespace(start=lambda: asyncio.run(dispatch()))
    runpod.serverless.start({"handler": handler, "return_aggregate_stream": True})
