"""The worker's life: load, take jobs, and exit when told to or when the engine fails."""

import importlib
import os

from prong.config.settings import Settings
from prong.service.load_log import start_load_log
from prong.service.lull import load_tower_in_a_lull
from prong.service.startup import start_engine
from prong.service.watchdog import Watchdog, abandon
from prong.worker.intake import Intake

_SDK_DEFAULTS = {
    # Its own default logs every answer.
    "RUNPOD_LOG_LEVEL": "INFO",
    # Its fitness checks run after the load. They lengthen every cold start, and end a sound worker
    # for a full disk or a full GPU. The engine's warm-up has run the model itself by then.
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
}


def run_worker(settings: Settings, *, through_queue: bool) -> None:
    """Runs the worker. Without `through_queue`, the SDK's test server, which reads its flags."""
    config = settings.engine_config(on_platform=through_queue)
    for name, value in _SDK_DEFAULTS.items():
        os.environ[name] = os.environ.get(name) or value
    engine = start_engine(config, meanwhile=lambda: importlib.import_module("prong.worker.sdk"))
    from prong.handler import make_handler
    from prong.worker import sdk

    start_load_log(engine)
    load_tower_in_a_lull(engine)
    watchdog = Watchdog(engine)
    intake = Intake(engine, settings.max_concurrency)
    handler = make_handler(
        engine, settings.serving(), through_queue=through_queue, preparing=intake.preparing
    )
    sdk.run(handler, intake, watchdog.find_fault, settings.output_format)
    if fault := watchdog.find_fault():
        abandon(fault)
    engine.close()
