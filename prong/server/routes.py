"""HTTP around the routes: health, the key, bodies, statuses and streams."""

from __future__ import annotations

import asyncio
import hmac
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from aiohttp import web

from prong.engine.errors import RequestError
from prong.jobs import limits
from prong.jobs.api_call import ApiCall
from prong.jobs.json_reading import read_json_async
from prong.openai.api import Api, find_route, route_error
from prong.openai.errors import StatusError
from prong.server.cors import Cors
from prong.service import metrics
from prong.service.job_log import JobLog
from prong.service.tally import Tally
from prong.service.transport import Transport
from prong.serving import Serving

if TYPE_CHECKING:
    from prong.engine.engine import Engine

_JSON = "application/json"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    # Or nginx would hold the events back.
    "X-Accel-Buffering": "no",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
# nginx's status for a client that left. It appears only in the metrics.
_CLIENT_LEFT = 499


class HttpRoutes:
    """The server's aiohttp handlers. They answer once the port opens; `ready` brings the model."""

    def __init__(self, api_key: str | None, cors: Cors) -> None:
        self._cors = cors
        self._key = None if api_key is None else os.fsencode(api_key)
        self._metrics = metrics.Metrics()
        self._api: Api | None = None
        self._open_calls = Tally()
        self.is_lost = False

    async def ready(self, engine: Engine, serving: Serving) -> None:
        # Making it renders chats, to find the model's format.
        self._api = await asyncio.to_thread(Api, engine, serving, Transport.http())
        self._metrics.watch(engine)

    def health_app(self) -> web.Application:
        app = web.Application(client_max_size=limits.MAX_BODY_BYTES)
        app.router.add_get("/ping", self._health)
        app.router.add_get("/health", self._health)
        return app

    def app(self) -> web.Application:
        app = self.health_app()
        app.router.add_get("/metrics", self._metrics_page)
        app.router.add_route("*", "/{path:.*}", self._call)
        self._cors.add_to(app)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        if self._api is None and request.path == "/ping":
            # RunPod's word for "still starting". Other probes take any 2xx for healthy.
            return web.Response(status=204)
        return web.Response(status=503 if self._api is None or self.is_lost else 200)

    async def _metrics_page(self, request: web.Request) -> web.Response:
        try:
            self._check_key(request)
        except RequestError as error:
            return _error_response(request, error)
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=self._metrics.page(), headers=headers)

    async def _call(self, request: web.Request) -> web.StreamResponse:
        with JobLog() as log:
            return await self._answer(request, log)

    async def _answer(self, request: web.Request, log: JobLog) -> web.StreamResponse:
        began, status = time.monotonic(), _CLIENT_LEFT
        response: web.StreamResponse
        try:
            self._check_key(request)
            if self._api is None:
                raise StatusError(503, "model", "is still loading; try again soon")
            # A call counts as open only once it has arrived, so a stalled upload keeps nobody out.
            data = await _read_body(request)
            if self._open_calls.count >= limits.MAX_OPEN_CALLS:
                problem = f"already has {limits.MAX_OPEN_CALLS:,} calls open; try again soon"
                raise StatusError(503, "worker", problem)
            with self._open_calls:
                body = await read_json_async(data, "body") if data else None
                reply = await self._api.reply(ApiCall(request.path, body, request.method))
                if isinstance(reply, bytes):
                    response = web.Response(body=reply, content_type=_JSON)
                    status = response.status
                else:
                    response = web.StreamResponse(headers=_STREAM_HEADERS)
                    status = await self._stream(request, response, reply, began, log)
        except ConnectionError:
            log.stop()
            response = web.Response(status=status)
        except Exception as error:
            log.fail(error)
            response = _error_response(request, error)
            status = response.status
        finally:
            route = find_route(request.path)[0] or "other"
            self._metrics.count_request(route, status, time.monotonic() - began)
        return response

    async def _stream(
        self,
        request: web.Request,
        response: web.StreamResponse,
        reply: AsyncGenerator[bytes, None],
        began: float,
        log: JobLog,
    ) -> int:
        """Sends a stream, and returns the status that it deserved. Before a chunk, it raises."""
        async with aclosing(reply) as chunks:
            first = await anext(chunks)
            self._metrics.count_first_chunk(time.monotonic() - began)
            await response.prepare(request)
            sent = first.count(b"\n\n")
            try:
                await response.write(first)
                async for chunk in chunks:
                    sent += chunk.count(b"\n\n")
                    await response.write(chunk)
            except ConnectionError:
                log.stop()
                return _CLIENT_LEFT
            except Exception as error:
                log.fail(error)
                failure = route_error(request.path, error)
                await response.write(failure.event(sent))
                return failure.status
        return response.status

    def _check_key(self, request: web.Request) -> None:
        if self._key is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        keys = key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        if not any(hmac.compare_digest(os.fsencode(each), self._key) for each in keys):
            problem = "should be Bearer, then this server's API_KEY; or send that as x-api-key"
            raise StatusError(401, "Authorization", problem, "invalid_api_key")


async def _read_body(request: web.Request) -> bytes:
    too_large = f"should have at most {limits.MAX_BODY_BYTES // 10**6} MB"
    if (request.content_length or 0) > limits.MAX_BODY_BYTES:
        raise StatusError(413, "body", too_large)
    try:
        async with asyncio.timeout(limits.MAX_UPLOAD_S):
            return await request.read()
    except TimeoutError:
        raise StatusError(408, "body", f"should arrive within {limits.MAX_UPLOAD_S} s") from None
    except web.HTTPRequestEntityTooLarge:
        raise StatusError(413, "body", too_large) from None
    except web.RequestPayloadError:
        raise RequestError("body", "does not match its length or encoding headers") from None


def _error_response(request: web.Request, error: Exception) -> web.Response:
    status, body, _ = route_error(request.path, error)
    headers = _ERROR_HEADERS.get(status)
    return web.Response(status=status, body=body, content_type=_JSON, headers=headers)
