"""A real worker process, on a loopback queue."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.loopback import STAY_ON_LOOPBACK, TIMEOUT_S, LoopbackQueue
from prong.config import sources, vllm_settings
from prong.config.settings import Settings

ROOT = Path(__file__).parents[2]
HANDLER = str(ROOT / "handler.py")
SETTING_NAMES = frozenset(field.alias for field in Settings.model_fields.values())
VLLM_NAMES = frozenset([*vllm_settings.RENAMED, *vllm_settings.REFUSED, *vllm_settings.IGNORED])
VLLM_NAMES |= {sources.FILE, sources.EXTRA_ARGS}


def environment(**settings):
    """This process's environment, with no setting of Prong's or RunPod's but those given.

    ENFORCE_EAGER passes, so that a whole run of the tests can do without graphs.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in (SETTING_NAMES | VLLM_NAMES) - {"ENFORCE_EAGER"}
        and not name.startswith("RUNPOD_")
    }
    given = {name: str(value) for name, value in settings.items()}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path} | given | STAY_ON_LOOPBACK


def python(*arguments, **settings):
    """What a child that must succeed printed."""
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(
        command, env=environment(**settings), cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-1000:] + run.stderr[-3000:]
    return run.stdout


class Worker:
    """Starts at once and loads in the background. `settings` are environment variables.

    With no `queue`, it makes one of its own.
    """

    def __init__(self, arguments=(HANDLER,), *, queue=None, name="w1", **settings):
        self._owns_queue = queue is None
        self.queue = queue or LoopbackQueue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment(**self.queue.environment(name), **settings),
            cwd=ROOT,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            # So that closing it also ends the SDK's heartbeat process.
            start_new_session=True,
        )

    def log(self):
        """Both stdout and stderr, so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait(self, condition):
        """As the queue's, but fails with the worker's log as soon as the worker exits."""
        with suppress(TimeoutError):
            self.queue.wait(lambda: condition() or self.process.poll() is not None)
        value = condition()
        assert value, f"exit status {self.process.poll()}:\n{self.log()}"
        return value

    def result(self, job):
        """The body of the job's last post: {"output": [every yield]} or {"error": ...}."""
        return self.wait(lambda: job.results)[0]

    def run(self, job_input, **link):
        return self.result(self.queue.submit(job_input, **link))

    def choices(self, job):
        """The one yield of a job that does not stream."""
        result = self.result(job)
        assert "error" not in result, result
        [choices] = result["output"]
        return choices

    def generate(self, job_input, **link):
        return self.choices(self.queue.submit(job_input, **link))

    def exit_status(self):
        return self.process.wait(TIMEOUT_S)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()
        if self._owns_queue:
            self.queue.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Server(Worker):
    """`prong serve`, on a free port of 127.0.0.1."""

    def __init__(self, arguments=("-m", "prong"), **settings):
        super().__init__((*arguments, "serve"), **({"PORT": 0} | settings))

    @property
    def url(self):
        """Known before the model has loaded."""
        return self.wait(lambda: re.search(r"Listening on (\S+)\n", self.log()))[1]

    def ready(self):
        self.wait(lambda: "Ready: " in self.log())
        return self


def join_stream(chunks):
    """A stream's chunks as the unstreamed answer, checking the rules of each entry on the way."""
    joined = {}
    for chunk in chunks:
        indexes = [entry["index"] for entry in chunk]
        assert indexes and indexes == sorted(set(indexes))
        for entry in chunk:
            choice = joined.setdefault(entry["index"], {"finish_reason": None})
            assert choice["finish_reason"] is None, "an entry came after its choice's last"
            deltas = entry.keys() & {"text", "token_ids", "logprobs", "prompt_logprobs"}
            assert entry["finish_reason"] or any(entry[key] for key in deltas), "an empty entry"
            choice |= entry | {key: choice[key] + entry[key] for key in deltas & choice.keys()}
            for key in deltas & {"token_ids", "logprobs"}:
                assert len(choice[key]) == entry["usage"]["output"]
    assert all(choice["finish_reason"] for choice in joined.values())
    return [joined[index] for index in sorted(joined)]
