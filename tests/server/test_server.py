"""What only the HTTP server has: statuses, the key, metrics, disconnects and its life."""

import json
import signal
import socket
from contextlib import ExitStack, closing, nullcontext
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from prong import StartupError
from prong.config.settings import Settings
from prong.jobs import limits
from prong.server import serve
from tests.support.scripted import COMMAND
from tests.support.worker import Server

KEY = {"Authorization": "Bearer sesame"}
ROUTE = "/v1/completions"
SITE = "https://app.example.com"
ENDLESS = 10**6
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\n"


def send(server, path, body=None, headers=KEY):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def fetch(*arguments, **keywords):
    with closing(send(*arguments, **keywords)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def send_raw(server, data):
    host, _, port = server.url.removeprefix("http://").partition(":")
    connection = socket.create_connection((host, int(port)), timeout=120)
    connection.sendall(data)
    return connection


def scripted_server(constants=None, **settings):
    constants = json.dumps(constants or {})
    return Server(COMMAND, MODEL_NAME="scripted", SCRIPTED_CONSTANTS=constants, **settings)


@pytest.fixture(scope="module")
def server(tiny):
    settings = {"MODEL_NAME": tiny, "DEVICE": "cpu", "KV_CACHE_TOKENS": 8192}
    settings["ALLOWED_ORIGINS"] = f'["{SITE}"]'
    with Server(API_KEY="sesame", SERVED_MODEL_NAME="Org/Tiny", **settings) as server:
        yield server.ready()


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
        (401, ROUTE, {"prompt": "a"}, {"x-api-key": "barley"}),
        (404, "/v1/embeddings", {}, KEY),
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


def cors_headers(server, origin, body=None, method="POST", **headers):
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request(method, ROUTE, json.dumps(body), {"Origin": origin} | headers)
        response = connection.getresponse()
    prefix = "Access-Control-Allow-"
    allowed = {k.removeprefix(prefix): v for k, v in response.getheaders() if k.startswith(prefix)}
    return response.status, allowed


def test_only_the_named_origins_are_allowed(server, scripted):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-api-key",
    }
    granted = {"Origin": SITE, "Methods": "POST", "Headers": "authorization, x-api-key"}
    assert cors_headers(server, SITE, method="OPTIONS", **asking) == (204, granted)
    assert cors_headers(server, SITE + ".net", method="OPTIONS", **asking) == (204, {})
    assert cors_headers(scripted, SITE, method="OPTIONS", **asking) == (405, {})
    body = {"prompt": "a", "max_tokens": 1, "stream": True}
    assert cors_headers(server, SITE, body, **KEY) == (200, {"Origin": SITE})
    assert cors_headers(server, SITE, body) == (401, {"Origin": SITE})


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
def test_a_client_that_leaves_aborts_its_call(scripted, stream):
    prompts = [f"slow, left {stream} {number}" for number in range(2)]
    body = {"prompt": prompts, "max_tokens": ENDLESS, "stream": stream}
    with closing(send(scripted, ROUTE, body)):
        scripted.wait(lambda: f"submitted {prompts[1]}" in scripted.log())
    scripted.wait(lambda: f"aborted {prompts[1]}" in scripted.log())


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


@pytest.mark.parametrize(
    "request_text",
    [
        b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer my-secret\x00\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nAuthorization : Bearer my-secret\r\n\r\n",
        b"GET /v1/models?my secret HTTP/1.1\r\n\r\n",
        HEAD + b'Content-Length: 2\r\n\r\n{}{"prompt": "my secret"}\r\n\r\n',
        HEAD + b'Transfer-Encoding: chunked\r\n\r\n{"prompt": "my secret"}\r\n',
        HEAD + b"Content-Encoding: gzip\r\nContent-Length: 9\r\n\r\nmy secret",
        HEAD + b"X-Long: " + b"my secret" * 2000 + b"\r\n\r\n",
    ],
    ids=["nul", "space", "url", "short length", "not chunked", "not gzip", "long line"],
)
def test_malformed_http_is_refused_and_not_quoted_in_the_log(scripted, request_text):
    before = len(scripted.log())
    with send_raw(scripted, request_text) as connection:
        assert connection.recv(12).endswith(b" 400")
    assert fetch(scripted, "/ping")[0] == 200
    assert "secret" not in scripted.log()[before:]


@pytest.fixture(scope="module")
def small():
    with scripted_server(
        {"jobs.limits.MAX_OPEN_CALLS": 1, "jobs.limits.MAX_UPLOAD_S": 1}
    ) as server:
        yield server.ready()


def test_a_full_server_turns_calls_away_until_one_ends(small):
    with closing(send(small, ROUTE, {"prompt": "slow", "max_tokens": ENDLESS})):
        small.wait(lambda: "submitted slow" in small.log())
        status, text = fetch(small, ROUTE, {"prompt": "fast"})
        assert status == 503 and "calls open" in text
        assert fetch(small, "/ping")[0] == 200
    small.wait(lambda: fetch(small, ROUTE, {"prompt": "fast"})[0] == 200)


def test_stalled_uploads_keep_nobody_out_and_get_a_408(small):
    with ExitStack() as stack:
        stalled = HEAD + b"Content-Length: 100\r\n\r\n{"
        uploads = [stack.enter_context(send_raw(small, stalled)) for _ in range(3)]
        assert fetch(small, ROUTE, {"prompt": "fast"})[0] == 200
        assert [each.recv(12) for each in uploads] == [b"HTTP/1.1 408"] * 3


@pytest.mark.parametrize(
    ("settings", "on_platform", "is_allowed"),
    [
        ({"HOST": "0.0.0.0"}, False, False),
        ({"HOST": "::"}, False, False),
        ({"HOST": "a-name"}, False, False),
        ({"HOST": "0.0.0.0", "API_KEY": " ", "ALLOW_NO_API_KEY": "false"}, False, False),
        ({"HOST": "0.0.0.0", "API_KEY": "sesame"}, False, True),
        ({"HOST": "0.0.0.0", "ALLOW_NO_API_KEY": "true"}, False, True),
        ({"HOST": "0.0.0.0"}, True, True),
        ({"HOST": "localhost"}, False, True),
        ({"HOST": "::1"}, False, True),
    ],
)
def test_a_server_that_others_can_reach_needs_a_key(
    monkeypatch, caplog, settings, on_platform, is_allowed
):
    async def record(*_):
        served.append(True)

    served = []
    monkeypatch.setattr(serve, "_serve", record)
    with nullcontext() if is_allowed else pytest.raises(StartupError, match=r"^API_KEY: is req"):
        serve.run_server(Settings(**({"API_KEY": ""} | settings)), on_platform=on_platform)
    assert bool(served) == is_allowed
    assert ("Serving with no API_KEY" in caplog.text) == on_platform


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_while_loading_is_handled_as_a_first_process_must(tmp_path, number, status):
    """A signal's default action gives a negative status, and does nothing to a container's."""
    with scripted_server(SCRIPTED_GATE=tmp_path / "never") as server:
        server.wait(lambda: "loading" in server.log())
        server.process.send_signal(number)
        assert server.exit_status() == status


def test_a_second_signal_does_not_wait_for_the_calls():
    body = {"prompt": "slow", "max_tokens": ENDLESS}
    with scripted_server() as server, closing(send(server.ready(), ROUTE, body)):
        server.wait(lambda: "submitted slow" in server.log())
        server.process.send_signal(signal.SIGTERM)
        server.wait(lambda: "Stopping once" in server.log())
        server.process.send_signal(signal.SIGTERM)
        assert server.exit_status() == 143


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
