"""A line's result: a native job's from the handler, and an OpenAI call's from its route."""

from __future__ import annotations

import asyncio
import uuid
from typing import TYPE_CHECKING, Any

import orjson

from prong.batch.input_file import Line
from prong.engine.errors import RequestError, error_line
from prong.handler import make_handler
from prong.jobs.api_call import ApiCall
from prong.jobs.field_types import json_text
from prong.openai.api import Api, route_error
from prong.service.tally import Tally
from prong.service.transport import Transport
from prong.serving import Serving
from prong.worker.local import job_result

if TYPE_CHECKING:
    from prong.engine.engine import Engine

_IDS = ("id", "custom_id")
# A record holds a whole reply.
_STREAM_FIELDS = ("stream", "stream_options")


class Answerer:
    """Answers lines. `preparing` counts those that have yet to reach the engine."""

    def __init__(self, engine: Engine, serving: Serving, preparing: Tally) -> None:
        self._handler = make_handler(engine, serving, preparing=preparing)
        self._engine, self._serving, self._preparing = engine, serving, preparing
        self._api: asyncio.Future[Api] | None = None

    async def result(self, line: Line) -> dict[str, Any]:
        """What the line's record says of it. A bad line's has its error."""
        try:
            given = line.read()
            ids = _ids(given)
        except RequestError as error:
            return {"error": error_line(error)}
        if "url" in given or ("custom_id" in given and "body" in given):
            return await self._call_result(given)
        if "input" not in given:
            given = {"input": {name: given[name] for name in given if name not in _IDS}}
        job = {"id": f"line-{line.number}", "input": given["input"]}
        return ids | await job_result(self._handler, job)

    async def _call_result(self, given: dict[str, Any]) -> dict[str, Any]:
        """As a line of the output of OpenAI's Batch API."""
        status, failure = 200, None
        try:
            reply = await (await self._made_api()).reply(_call(given))
            assert isinstance(reply, bytes)
            body = orjson.loads(reply)
        except Exception as error:
            refusal = route_error(str(given.get("url")), error)
            status, body = refusal.status, orjson.loads(refusal.body)
            details = body["error"]
            code = details.get("code") or details["type"]
            failure = {"code": code, "message": details["message"]}
        name = uuid.uuid4().hex
        return {
            "id": f"batch_req_{name}",
            "custom_id": given.get("custom_id"),
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": failure,
        }

    async def _made_api(self) -> Api:
        # Making it renders chats, to find the model's format.
        self._api = self._api or asyncio.get_running_loop().run_in_executor(
            None, Api, self._engine, self._serving, Transport(), self._preparing
        )
        with self._preparing:
            return await self._api


def _ids(given: dict[str, Any]) -> dict[str, Any]:
    ids = {name: given[name] for name in _IDS if name in given}
    for name, value in ids.items():
        try:
            json_text(value)
        except ValueError as error:
            raise RequestError(name, str(error)) from None
    return ids


def _call(given: dict[str, Any]) -> ApiCall:
    url, method, body = given.get("url"), given.get("method") or "POST", given.get("body")
    if not isinstance(url, str):
        raise RequestError("url", "should be a route, such as /v1/chat/completions")
    if str(method).upper() != "POST":
        raise RequestError("method", "should be POST")
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if name not in _STREAM_FIELDS}
    return ApiCall(url, body, "POST")
