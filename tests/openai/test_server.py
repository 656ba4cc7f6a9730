"""What only the HTTP server has: statuses, the key, metrics, disconnects and its life."""

import json
import signal
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from prong import limits
from tests.front.scripted import COMMAND
from tests.support.worker import Server

KEY = {"Authorization": "Bearer sesame"}
ROUTE = "/v1/completions"
ENDLESS = 10**6


def send(server, path, body=None, headers=KEY):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def fetch(*arguments, **keywords):
    with closing(send(*arguments, **keywords)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def scripted_server(**settings):
    return Server(COMMAND, MODEL_NAME="scripted", **settings)


@pytest.fixture(scope="module")
def scripted():
    with scripted_server() as server:
        yield server.ready()


@pytest.mark.parametrize(
    ("status", "path", "body", "headers"),
    [
        (400, ROUTE, b"{", KEY),
        (400, ROUTE, b"[]", KEY),
        (400, ROUTE, b"[" * 5000, KEY),
        (400, ROUTE, b'{"prompt": "\\ud800"}', KEY),
        (400, ROUTE, b'{"prompt": "a", "temperature": NaN}', KEY),
        (400, ROUTE, {"prompt": [512], "stream": True}, KEY),
        (401, "/v1/models", None, {}),
        (401, "/metrics", None, {}),
        (401, ROUTE, {"prompt": "a"}, {"Authorization": "Bearer sésame"}),
        (404, "/v1/messages", {}, KEY),
        (404, "/v1/models/other", None, KEY),
        (405, ROUTE, None, KEY),
        (413, ROUTE, b"", KEY | {"Content-Length": str(limits.MAX_BODY_BYTES + 1)}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_has_its_status_and_openais_form(server, status, path, body, headers):
    got, text = fetch(server, path, body, headers)
    assert got == status
    assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}
    assert "Traceback" not in server.log()


def test_health_needs_no_key_and_a_model_can_be_retrieved(server):
    assert fetch(server, "/ping", headers={}) == (200, "")
    assert json.loads(fetch(server, "/openai/v1/models/Org%2FTiny")[1])["id"] == "Org/Tiny"


def test_metrics_count_calls_and_tokens(server):
    def read():
        families = text_string_to_metric_families(fetch(server, "/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = read()
    body = {"prompt": [5, 6], "max_tokens": 7, "ignore_eos": True, "stream": True}
    assert fetch(server, ROUTE, json.dumps(body).encode("utf-16"))[0] == 200
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert grown["prong_requests_total", ROUTE, "200"] == 1
    assert grown["prong_first_chunk_seconds_count",] == 1
    assert grown["prong_prompt_tokens_total",] == 2
    assert grown["prong_generated_tokens_total",] == 7


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_jobs(scripted, stream):
    prompts = [f"slow, left {stream} {number}" for number in range(2)]
    body = {"prompt": prompts, "max_tokens": ENDLESS, "stream": stream}
    with closing(send(scripted, ROUTE, body)):
        scripted.wait(lambda: f"submitted {prompts[1]}" in scripted.log())
    scripted.wait(lambda: all(f"aborted {prompt}" in scripted.log() for prompt in prompts))


def test_many_streams_at_once_each_get_all_their_text(scripted):
    body = {"prompt": "slow", "max_tokens": 30, "stream": True}
    with ExitStack() as stack:
        for each in [stack.enter_context(closing(send(scripted, ROUTE, body))) for _ in range(40)]:
            *events, done = each.getresponse().read().removeprefix(b"data: ").split(b"\n\ndata: ")
            assert "".join(json.loads(e)["choices"][0]["text"] for e in events) == "x" * 30
            assert done == b"[DONE]\n\n"


def test_a_bug_is_a_500_that_quotes_nothing(scripted):
    status, text = fetch(scripted, ROUTE, {"prompt": "raise my secret"})
    assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
    assert "secret" not in text


def test_a_full_server_turns_calls_away_until_one_ends():
    with scripted_server(SCRIPTED_OPEN_CALLS=1) as server:
        with closing(send(server.ready(), ROUTE, {"prompt": "slow", "max_tokens": ENDLESS})):
            server.wait(lambda: "submitted slow" in server.log())
            status, text = fetch(server, ROUTE, {"prompt": "fast"})
            assert status == 503 and "calls open" in text
            assert fetch(server, "/ping")[0] == 200
        server.wait(lambda: fetch(server, ROUTE, {"prompt": "fast"})[0] == 200)


def test_from_loading_to_sigterm(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with scripted_server(SCRIPTED_GATE=tmp_path / "loaded", PORT_HEALTH=port) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [fetch(server, path)[0] for path in ("/ping", "/health", "/v1/models")] == [
            204,
            503,
            503,
        ]
        (tmp_path / "loaded").touch()
        server.ready()
        with closing(HTTPConnection("127.0.0.1", port)) as health:
            health.request("GET", "/ping")
            assert health.getresponse().status == 200
        with closing(send(server, ROUTE, {"prompt": "slow", "max_tokens": 50})) as running:
            server.wait(lambda: "submitted slow" in server.log())
            server.process.send_signal(signal.SIGTERM)
            assert json.load(running.getresponse())["choices"][0]["text"] == "x" * 50
        assert server.exit_status() == 0


def test_a_dead_engine_fails_its_calls_and_ends_the_process():
    with scripted_server() as server:
        body = {"prompt": "slow", "max_tokens": ENDLESS, "stream": True}
        with closing(send(server.ready(), ROUTE, body)) as running:
            stream = running.getresponse()
            assert fetch(server, ROUTE, {"prompt": "die"})[0] == 503
            assert json.loads(stream.read().split(b"data: ")[-1])["error"]["type"] == "server_error"
        assert server.exit_status() == 1


def test_a_port_in_use_is_one_line(scripted):
    with scripted_server(PORT=scripted.url.rpartition(":")[2]) as second:
        assert second.exit_status() == 1
        [line] = second.log().splitlines()
        assert line.startswith("Cannot start: PORT: cannot listen on 127.0.0.1:")
