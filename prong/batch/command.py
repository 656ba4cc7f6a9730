"""A batch's life: check both files, load, and keep the engine busy until each line has a record."""

from __future__ import annotations

import asyncio
import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prong.batch.input_file import InputFile, Line
from prong.batch.output_file import OutputFile
from prong.batch.progress import Progress
from prong.batch.results import Answerer
from prong.config.settings import Settings
from prong.service import job_log
from prong.service.startup import start_engine
from prong.service.watchdog import Watchdog, exit_now
from prong.serving import Serving
from prong.worker.intake import Intake

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger(__name__)

# The most lines that run at once. More would be no faster, and a kill would waste more work.
_MOST_LINES = {"cuda": 1024, "cpu": 64}
_ROOM_INTERVAL_S = 0.02
_RESUME = "run the same command to resume"


def run_batch(settings: Settings, input_path: Path, output_path: Path) -> int | str:
    """The exit status, or the line that says why the batch stopped. Raises StartupError."""
    config, serving = settings.engine_config(on_platform=False), settings.serving()
    # A line's record says how it ended, and a log line for each would bury the progress.
    job_log.logger.setLevel(logging.ERROR)
    try:
        source = InputFile(input_path)
        with OutputFile(output_path, source, serving.model_names[0]) as output:
            total = sum(1 for _ in source)
            if output.records == total:
                Progress(total, total).show(total, output.failures, 0)
                _warn_of_failures(output)
                return 0
            if output.records:
                logger.info("Resuming: %d of %d lines have results", output.records, total)
            with closing(start_engine(config)) as engine:
                progress = Progress(total, output.records)
                asyncio.run(_answer_lines(engine, serving, source, output, progress))
    except OSError as error:
        # An error in writing names no file.
        return f"Cannot use {error.filename or output_path}: {error.strerror}"
    if source.has_changed():
        return f"{input_path} changed while the batch ran: {_RESUME}"
    _warn_of_failures(output)
    return 0


def _warn_of_failures(output: OutputFile) -> None:
    if output.failures:
        logger.warning(
            '%d of %d lines failed: see "error" in their records in %s. To run them again, delete '
            "those records and %s", output.failures, output.records, output.path, _RESUME,
        )  # fmt: skip


async def _answer_lines(
    engine: Engine, serving: Serving, source: InputFile, output: OutputFile, progress: Progress
) -> None:
    intake, watchdog = Intake(engine, _MOST_LINES[engine.device_type]), Watchdog(engine)
    answerer, lines = Answerer(engine, serving, intake.preparing), output.unanswered()
    running: dict[asyncio.Task[dict[str, Any]], Line] = {}
    has_more, line_ended = True, asyncio.Event()

    def report() -> None:
        output.sync()
        progress.show(output.records, output.failures, engine.stats().generated_tokens)

    while True:
        for _ in range(intake.jobs_wanted(held=len(running)) if has_more else 0):
            # What was read from a file that has changed may be half of each version.
            if (line := next(lines, None)) is None or source.has_changed():
                has_more = False
                break
            task = asyncio.create_task(answerer.result(line))
            task.add_done_callback(lambda _: line_ended.set())
            running[task] = line
        if not (running or has_more):
            return report()
        line_ended.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(line_ended.wait(), _ROOM_INTERVAL_S)
        # The lines that a lost engine has failed get no record, so that they run again.
        if fault := watchdog.find_fault():
            logger.error("The engine is lost (%s): %s", fault, _RESUME)
            exit_now(1)
        for task in [each for each in running if each.done()]:
            output.append(running.pop(task), task.result())
        if progress.is_due():
            report()
