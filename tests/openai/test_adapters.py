"""A job's `model` picks its adapter, on every way in."""

import asyncio
import json
import re
import shlex

import pytest

from prong import LLM, RequestError
from prong.config.settings import Settings
from prong.handler import make_handler
from prong.serving import Serving
from prong.worker.local import job_result
from tests.support.adapters import write_adapter, write_adapters
from tests.test_docs import blocks

CHAT = [{"role": "user", "content": "Hello"}]
GREEDY = {"max_tokens": 8, "temperature": 0}
ROUTES = {
    "/v1/chat/completions": ({"messages": CHAT}, lambda r: r["choices"][0]["message"]["content"]),
    "/v1/completions": ({"prompt": "Hello"}, lambda r: r["choices"][0]["text"]),
    "/v1/responses": ({"input": "Hello"}, lambda r: r["output"][0]["content"][0]["text"]),
    "/v1/messages": ({"messages": CHAT}, lambda r: r["content"][0]["text"]),
}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    modules = write_adapters(tiny, tmp_path_factory.mktemp("adapters"))
    modules["Org/SQL"] = modules.pop("a")
    with LLM(tiny, device="cpu", kv_cache_tokens=1024, lora_modules=modules, max_loras=2) as llm:
        yield llm


def run(llm, job, output_format="native"):
    handler = make_handler(llm.engine, Serving(("base",), output_format))
    return asyncio.run(job_result(handler, {"input": job}))


def texts(llm, **source):
    found = {m: llm.generate(model=m, **source, **GREEDY)[0]["text"] for m in (None, "Org/SQL")}
    assert len({*found.values()}) == 2
    return found


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_applies_the_adapter_and_names_it(llm, route):
    body, text_of = ROUTES[route]
    expected = texts(llm, **(body if "prompt" in body else {"messages": CHAT}))
    body = body | ({"max_output_tokens": 8, "temperature": 0} if "input" in body else GREEDY)
    for model, adapter in {"org/sql": "Org/SQL", "BASE": None, None: None}.items():
        [reply] = run(llm, {"route": route, "body": body | {"model": model}})["output"]
        assert (reply["model"], text_of(reply).strip()) == (
            adapter or "base",
            expected[adapter].strip(),
        )
    failure = run(llm, {"route": route, "body": body | {"model": "Org/SQ"}})["error"]
    assert "not_found" in failure and "serves base, b, c, Org/SQL" in failure


@pytest.mark.parametrize(
    ("output_format", "text_of"),
    [
        ("native", lambda chunk: chunk[0]["text"]),
        ("openai", lambda chunk: chunk["choices"][0]["text"]),
        ("worker-vllm", lambda chunk: chunk["choices"][0]["tokens"][0]),
    ],
)
def test_a_job_names_an_adapter_and_never_a_path(llm, output_format, text_of):
    expected, job = texts(llm, prompt="Hello"), {"prompt": "Hello", **GREEDY}
    for more, adapter in [
        ({"model": "org/SQL"}, "Org/SQL"),
        ({"sampling_params": {"model": "Org/SQL"}}, "Org/SQL"),
        ({"model": "base"}, None),
        ({}, None),
    ]:
        [chunk] = run(llm, job | more, output_format)["output"]
        assert text_of(chunk) == expected[adapter]
    for model in ("Org/SQ", llm.engine.config.lora_modules["b"]):
        assert (
            "model: is not served here" in run(llm, job | {"model": model}, output_format)["error"]
        )


def test_python_streams_with_an_adapter_and_refuses_another_name(llm):
    chunks = llm.stream("Hello", model="org/sql", **GREEDY)
    assert "".join(chunk[0]["text"] for chunk in chunks) == texts(llm, prompt="Hello")["Org/SQL"]
    with pytest.raises(RequestError, match=r"^model: is not served here"):
        llm.generate("Hello", model="d")


def test_a_native_job_is_refused_an_adapter_by_a_worker_with_none(native):
    job = {"input": {"prompt": "Hello", "model": "sql"}}
    assert "is not served" in asyncio.run(job_result(make_handler(native.engine), job))["error"]


def test_the_list_of_models(llm):
    [page] = run(llm, {"route": "/v1/models"})["output"]
    cards = [(card["id"], card.get("parent")) for card in page["data"]]
    assert cards == [("base", None), ("b", "base"), ("c", "base"), ("Org/SQL", "base")]
    assert run(llm, {"route": "/v1/models/org/sql"})["output"] == page["data"][-1:]


def test_the_pages_examples_run(tiny, tmp_path, monkeypatch, capsys):
    """A tiny model and its adapters stand in the folders that the page names."""
    monkeypatch.chdir(tmp_path)
    [settings], [program] = blocks("lora.md", "sh"), blocks("lora.md", "python")
    variables = dict(word.split("=", 1) for word in shlex.split(settings))
    (tmp_path / variables["MODEL_NAME"]).parent.mkdir()
    (tmp_path / variables["MODEL_NAME"]).symlink_to(tiny)
    for seed, path in enumerate(re.findall(r"=([^,]+)", variables["LORA_MODULES"])):
        write_adapter(tiny, tmp_path / path, seed=seed)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    names = {"LLM": lambda *given, **more: LLM(*given, device="cpu", kv_cache_tokens=512, **more)}
    exec(program.replace("from prong import LLM", ""), names)
    with names["llm"] as llm:
        assert llm.engine.config.lora_modules == Settings.read().lora_modules
        handler = make_handler(llm.engine, Settings.read().serving())
        *good, bad, shown = map(json.loads, blocks("lora.md", "json"))
        assert good and all("output" in asyncio.run(job_result(handler, job)) for job in good)
        assert asyncio.run(job_result(handler, bad)) == shown
    assert capsys.readouterr().out
