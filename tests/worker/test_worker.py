"""Jobs through real worker processes: the four faults of other engines, cancels and errors."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import SMOL, reference_model, write_tiny_model
from tests.support.processors import LISTED
from tests.support.worker import Worker, join_stream

EOS_IDS = [2, 40, 41]
SETTINGS = {"DEVICE": "cpu", "MAX_MODEL_LEN": 2048, "KV_CACHE_TOKENS": 8192, "OMP_NUM_THREADS": 1}
SECRET = "my secret is the quick brown fox"

# An EOS is likely enough that the three choices end at different steps.
UNEVEN = {
    "prompt": "Name a colour:",
    "sampling_params": {
        "n": 3,
        "temperature": 0.85,
        "seed": 3,
        "max_tokens": 60,
        "logit_bias": dict.fromkeys(EOS_IDS, 3.5),
        "return_token_ids": True,
    },
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Started together, since each takes seconds to load."""
    several = write_tiny_model(tmp_path_factory.mktemp("several_eos"), eos_ids=EOS_IDS)
    none = write_tiny_model(tmp_path_factory.mktemp("no_eos"), eos_ids=[])
    with (
        Worker(MODEL_NAME=several, LOGITS_PROCESSORS=LISTED, **SETTINGS) as several_eos,
        Worker(MODEL_NAME=none, **SETTINGS) as no_eos,
        Worker(MODEL_NAME=SMOL, **SETTINGS) as smol,
    ):
        yield {"several_eos": several_eos, "no_eos": no_eos, "smol": smol}


@pytest.fixture
def worker(workers):
    return workers["several_eos"]


@pytest.mark.parametrize("post_delay_s", [0, 0.2], ids=["quick link", "slow link"])
def test_three_choices_come_back_though_they_end_at_different_steps(worker, post_delay_s):
    choices = worker.generate(UNEVEN, post_delay_s=post_delay_s)
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    assert len({len(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        assert choice["token_ids"][-1] in EOS_IDS


@pytest.mark.parametrize("post_delay_s", [0, 0.2], ids=["quick link", "slow link"])
def test_three_streamed_choices_join_to_the_unstreamed_ones(worker, post_delay_s):
    job = worker.queue.submit(UNEVEN | {"stream": True}, post_delay_s=post_delay_s)
    assert worker.result(job) == {"output": job.chunks}
    choices = join_stream(job.chunks)
    assert choices == worker.generate(UNEVEN)
    assert all(choice["usage"]["output"] == len(choice["token_ids"]) for choice in choices)


def test_a_stream_of_text_alone_has_exact_usage(worker):
    job_input = {"prompt": [5, 6, 7], "n": 3, "seed": 1, "max_tokens": 40, "stop": ["he", " a"]}
    streamed = join_stream(worker.run(job_input | {"stream": True})["output"])
    with_ids = worker.generate(job_input | {"return_token_ids": True})
    for choice in with_ids:
        assert choice["usage"] == {"input": 3, "output": len(choice.pop("token_ids"))}
    assert streamed == with_ids


def test_greedy_text_is_the_same_alone_and_batched(workers):
    worker = workers["smol"]
    prompts = [
        "Quartz is one of the most common",
        "Building a successful software platform is",
        "Justice studies is an",
        "In 1997 Ronald Phillips published",
    ]
    job_inputs = [{"prompt": prompt, "temperature": 0, "max_tokens": 16} for prompt in prompts]
    alone = [worker.generate(job_input)[0]["text"] for job_input in job_inputs[:2]]
    batched = [worker.choices(job)[0]["text"] for job in worker.queue.submit_together(job_inputs)]
    assert batched[:2] == alone

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for prompt, text in zip(prompts, batched, strict=True):
        prompt_ids = tokenizer.encode(prompt)
        ids = prompt_ids + tokenizer.encode(text)
        likeliest = reference_model(SMOL)(torch.tensor([ids])).logits[0].argmax(-1)
        assert tokenizer.decode(likeliest[len(prompt_ids) - 1 : -1]) == text


@pytest.mark.parametrize(
    ("model", "stop_ids", "ending_ids"),
    [("several_eos", [], EOS_IDS), ("several_eos", [50], [*EOS_IDS, 50]), ("no_eos", [50], [50])],
)
def test_min_tokens_holds_for_each_sequence_of_a_mixed_batch(workers, model, stop_ids, ending_ids):
    """The bias ends each choice on the first token that may end it."""
    worker, minimums = workers[model], [0, 1, 7, 3, 18]
    eager_to_end = {
        "n": 3,
        "logit_bias": dict.fromkeys(ending_ids, 100),
        "stop_token_ids": stop_ids,
        "return_token_ids": True,
    }
    jobs = worker.queue.submit_together(
        [
            eager_to_end | {"prompt": "the dog " * (1 + at), "min_tokens": minimum, "seed": at}
            for at, minimum in enumerate(minimums)
        ]
    )
    for job, minimum in zip(jobs, minimums, strict=True):
        choices = worker.choices(job)
        assert len(choices) == 3
        for choice in choices:
            ends = [token_id in ending_ids for token_id in choice["token_ids"]]
            assert ends == [False] * minimum + [True]


def test_min_tokens_with_nothing_to_mask(workers):
    job_input = {"prompt": "the dog", "n": 2, "min_tokens": 5, "max_tokens": 9}
    choices = workers["no_eos"].generate(job_input | {"logit_bias": {2: 100}})
    assert [(c["finish_reason"], c["usage"]["output"]) for c in choices] == [("length", 9)] * 2


def slow_job(tally, **fields):
    slow = {"name": "Slow", "kwargs": {"tally": str(tally)}}
    return {"prompt": SECRET, "ignore_eos": True, "logits_processors": [slow]} | fields


@pytest.mark.parametrize("post_delay_s", [0, 600], ids=["between posts", "during a post"])
def test_a_cancelled_job_stops_generating(worker, tmp_path, post_delay_s):
    tally = tmp_path / "tally"
    job_input = slow_job(tally, max_tokens=2000, stream=True)
    job = worker.queue.submit(job_input, post_delay_s=post_delay_s)
    worker.wait(lambda: job.chunks)
    worker.queue.cancel(job)
    worker.wait(lambda: f"{job.id} | Stopping job" in worker.log())

    other = {"prompt": "a", "max_tokens": 10, "ignore_eos": True}
    worker.generate(other)
    steps = tally.stat().st_size
    worker.generate(other)
    assert tally.stat().st_size == steps < 2000
    assert job.results == []


def test_a_backlog_stays_in_the_queue_until_the_cache_has_room(worker, tmp_path):
    """Eight of these jobs fill the cache, and each then runs for as long as the test does."""
    queue, slow = worker.queue, slow_job(tmp_path / "tally", max_tokens=1000, stream=True)
    jobs = queue.submit_together([slow | {"prompt": [5 + at] * 1000} for at in range(60)])
    worker.wait(lambda: len(jobs[0].chunks) > 20)
    assert 8 <= sum(job.worker is not None for job in jobs) <= 16
    last = queue.submit({"prompt": "a", "max_tokens": 1})
    for job in jobs[::-1]:
        queue.cancel(job)
    assert worker.choices(last)


def test_bad_jobs_harm_no_other_and_no_prompt_is_quoted(worker, tmp_path):
    good = slow_job(tmp_path / "tally", seed=5, max_tokens=20)
    bad = [
        ("prompt", {"prompt": [1, 512]}),
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": SECRET * 400}),
        ("prompt", {"prompt": SECRET * 100_000}),
        ("messages", {"messages": [{"role": "user", "content": SECRET * 100_000}]}),
        ("logit_bias", {"prompt": SECRET, "logit_bias": {"512": 1}}),
        ("logits_processors", {"prompt": SECRET, "logits_processors": [{"name": "Unlisted"}]}),
        ("logits_processors", {"prompt": SECRET, "logits_processors": [{"name": "Broken"}]}),
        ("structured_outputs", {"prompt": SECRET, "structured_outputs": {"regex": "("}}),
        ("temperature", {"prompt": SECRET, "temperature": -1}),
    ]
    good_job, *bad_jobs = worker.queue.submit_together([good, *(job for _, job in bad)])
    for job, (field, _) in zip(bad_jobs, bad, strict=True):
        error = worker.result(job)["error"]
        assert error.startswith(f"{field}: ")
        assert "\n" not in error
        assert "secret" not in error
    assert worker.choices(good_job) == worker.generate(good)
    assert "secret" not in worker.log()
