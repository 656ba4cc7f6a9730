"""CORS: which web pages' scripts a browser lets call the server."""

from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

_ANY = "*"
_PREFLIGHT_LASTS_S = 600


@dataclass(frozen=True)
class Cors:
    """The origins, methods and headers that are allowed. In each, `*` allows any."""

    origins: tuple[str, ...]
    methods: tuple[str, ...]
    headers: tuple[str, ...]
    credentials: bool

    def add_to(self, app: web.Application) -> None:
        """With no origins it adds nothing, and browsers keep every other site's scripts out."""
        if self.origins:
            app.middlewares.append(self._answer_preflight)
            # A stream's headers have left by the time that a middleware sees its response.
            app.on_response_prepare.append(self._add_headers)

    @web.middleware
    async def _answer_preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser asks first, and without the key."""
        return web.Response(status=204) if _is_preflight(request) else await handler(request)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        asked, told = request.headers, response.headers
        told.add("Vary", "Origin")
        origin = asked.get("Origin")
        if origin is None or not (_ANY in self.origins or origin in self.origins):
            return
        told["Access-Control-Allow-Origin"] = origin
        if self.credentials:
            told["Access-Control-Allow-Credentials"] = "true"
        if _is_preflight(request):
            method = asked["Access-Control-Request-Method"]
            headers = asked.get("Access-Control-Request-Headers", "")
            told["Access-Control-Allow-Methods"] = _granted(self.methods, method).upper()
            told["Access-Control-Allow-Headers"] = _granted(self.headers, headers)
            told["Access-Control-Max-Age"] = str(_PREFLIGHT_LASTS_S)


def _is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def _granted(allowed: tuple[str, ...], asked: str) -> str:
    # To a browser, a `*` would not cover Authorization.
    return asked if _ANY in allowed else ", ".join(allowed)
