"""The quick form of benchmarks.limits: its memory check, with no timing."""

import re
from dataclasses import replace

import pytest

from benchmarks.limits.cases import NAMED, build
from benchmarks.limits.trial import SHAPE, TARGET_MB, Worker
from benchmarks.synthetic_model import write_model
from tests.support import worker as queued
from tests.support.tokenizers import CHATML_TEMPLATE

VOCAB = 49_152
HUNGRY = ["prompt-logprobs", "prompts-stop-ids", "metadata", "truncated-text", "large-echo"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_model(replace(SHAPE, vocab=VOCAB), folder)
    (folder / "chat_template.jinja").write_text(CHATML_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def workers(model):
    """A server and a queue worker, which load side by side."""
    arguments = ("-m", "benchmarks.host_only")
    with (
        Worker("http", model, VOCAB) as server,
        queued.Worker(arguments, MODEL_NAME=model, KV_CACHE_TOKENS=32768) as worker,
    ):
        yield server, worker


@pytest.mark.parametrize(
    "fields",
    [{"n": 8}, {"n": 8, "beam_width": 8}, {"n": 2, "beam_width": 8, "force_words": ["77"]}],
)
def test_the_stand_ins_keep_to_the_masks(workers, fields):
    _, worker = workers
    pattern = r"( [a-f]{4}){2}[0-9]{6}"
    job = {"prompt": "a", "guided_regex": pattern, "max_tokens": 20, "logprobs": 5, "seed": 1}
    sent = worker.queue.submit(job | fields)
    [result] = worker.wait(lambda: sent.results)
    [choices] = result["output"]
    assert len({choice["text"] for choice in choices}) > 1
    for choice in choices:
        assert re.fullmatch(pattern, choice["text"])
        assert all(word in choice["text"] for word in fields.get("force_words", []))
        assert all(len({top["token_id"] for top in at["top"]}) == 5 for at in choice["logprobs"])


def test_no_call_adds_much_memory(workers):
    server, _ = workers
    for name in HUNGRY:
        # There is no time for a restart, so what earlier calls left counts against this one.
        kept_mb = server.kept_mb()
        result = server.run(NAMED[name], build(NAMED[name], VOCAB), seconds=1.5)
        assert kept_mb + result.added_mb <= TARGET_MB, (name, result)
        assert result.fault != "the worker died", name
