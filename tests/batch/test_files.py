"""A batch's two files, with no model."""

import json
import os
import random
import tracemalloc

import pytest

from prong.batch import input_file
from prong.batch.input_file import InputFile
from prong.batch.output_file import OutputFile
from prong.engine.errors import RequestError, StartupError

JOBS = [{"prompt": text} for text in ("é", "a\u2028b\x85", "🙂", "d", "e", "f")]
TEXTS = [json.dumps(job, ensure_ascii=False) for job in JOBS]
PLAIN = "\n".join(TEXTS)


@pytest.fixture
def source(tmp_path):
    def write(content=PLAIN):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return InputFile(path)

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def answer(source, out, numbers=None):
    """Answers the unanswered lines with these numbers, in that order, or else all."""
    with OutputFile(out, source, "m") as output:
        lines = {line.number: line for line in output.unanswered()}
        for number in lines if numbers is None else numbers:
            output.append(lines[number], {"output": "é"})
    return list(lines)


def recorded(out):
    return [json.loads(text)["line"] for text in out.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("between", "last"), [("\n", ""), ("\r\n", "\r\n"), ("\r\n \r\n", "\n\n")])
def test_a_file_reads_the_same_however_it_is_saved(source, encoding, between, last):
    digests = [line.digest for line in source()]
    lines = list(source((between.join(TEXTS) + last).encode(encoding)))
    assert [line.read() for line in lines] == JOBS
    assert [line.digest for line in lines] == digests
    assert lines[1].number == 1 + between.count("\n")


def test_joined_files_may_each_have_a_bom(source):
    content = b"\n".join(text.encode("utf-8-sig") for text in TEXTS)
    assert [line.read() for line in source(content)] == JOBS


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ('{"prompt": "é"}'.encode("cp1252"), "in another encoding"),
        ('{"prompt": "a"}'.encode("utf-16"), "in another encoding"),
        (b'{"prompt": ', "is not valid JSON"),
        (b"[1]", "should be a JSON object"),
        (b'{"prompt": "' + b"a" * 350 + b'"}', "at most 100 characters"),
    ],
)
def test_a_bad_line_spoils_no_other(source, monkeypatch, bad, problem):
    monkeypatch.setattr(input_file, "_MAX_LINE_CHARS", 100)
    first, second, third = source(b'{"a": 1}\n' + bad + b'\n{"a": 3}')
    assert (first.read(), third.read(), third.number) == ({"a": 1}, {"a": 3}, 3)
    with pytest.raises(RequestError, match=f"^line 2: .*{problem}"):
        second.read()


@pytest.mark.parametrize(
    "content", [json.dumps(JOBS), "[\n" + ",\n".join(TEXTS) + "\n]", json.dumps(JOBS[0], indent=1)]
)
def test_other_json_is_refused_whole(source, content):
    with pytest.raises(StartupError, match=r"one JSON object on each line \(line 1: "):
        source(content)


def test_a_pipe_is_refused_without_waiting_for_it(source, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for attempt in (InputFile, lambda path: OutputFile(path, source(), "m")):
        with pytest.raises(StartupError, match="should be a file"):
            attempt(tmp_path / "pipe")


@pytest.mark.parametrize("tail", [b"", b"\0" * 9])
def test_a_kill_at_any_byte_loses_and_doubles_nothing(source, out, tail):
    jobs, order = source(), [3, 1, 6, 2, 5, 4]
    answer(jobs, out, order)
    whole = out.read_bytes()
    for end in range(len(whole) + 1):
        out.write_bytes(whole[:end] + tail)
        kept = whole[:end].count(b"\n")
        assert answer(jobs, out) == sorted(order[kept:])
        assert recorded(out) == order[:kept] + sorted(order[kept:])


@pytest.mark.parametrize("seed", range(10))
def test_deleted_records_and_added_lines_are_what_runs_next(source, out, seed):
    draw = random.Random(seed)
    answer(source(), out)
    out.write_bytes(b"".join(draw.sample(out.read_bytes().splitlines(True), draw.randrange(7))))
    missing = sorted({*range(1, 8)} - {*recorded(out)})
    assert answer(source("\r\n".join([*TEXTS, "{}"]).encode("utf-16")), out) == missing


@pytest.mark.parametrize(
    "texts", [[*TEXTS[:2], "{}", *TEXTS[3:]], TEXTS[:2], [*TEXTS[:2], "", *TEXTS[2:]]]
)
def test_a_changed_line_is_named_and_the_output_is_left_alone(source, out, texts):
    answer(source(), out, [1, 3])
    out.write_bytes(before := out.read_bytes() + b'{"li')
    with pytest.raises(StartupError, match=r"^line 3 of .* has changed"):
        answer(source("\n".join(texts)), out)
    assert out.read_bytes() == before


def test_an_output_that_is_something_else_is_refused_and_left_alone(source, out, tmp_path):
    jobs = source()
    (tmp_path / "link").hardlink_to(jobs.path)
    with pytest.raises(StartupError, match="is the input too"):
        OutputFile(tmp_path / "link", jobs, "m")
    for content in (TEXTS[0], TEXTS[0] + "\n", "notes", "[]\n"):
        out.write_text(content)
        with pytest.raises(StartupError, match="line 1 is not a batch's record"):
            OutputFile(out, jobs, "m")
        assert out.read_text() == content


def test_one_output_has_one_model_and_one_writer(source, out):
    answer(source(), out, [1])
    with pytest.raises(StartupError, match="has results of m, and this batch would add those of n"):
        OutputFile(out, source(), "n")
    with OutputFile(out, source(), "m"), pytest.raises(StartupError, match="another batch"):
        OutputFile(out, source(), "m")


def test_memory_does_not_grow_with_the_files(source, out):
    def peak_bytes(count):
        jobs = source("{}\n" * count)
        out.unlink(missing_ok=True)
        answer(jobs, out, [*range(2, count)])
        tracemalloc.start()
        try:
            assert answer(jobs, out) == [1, count]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(6000) < peak_bytes(3000) + 10_000
