"""Fetches a chat's images from their URLs. No error repeats a URL, which may hold a secret."""

import asyncio
import re
import socket
from collections.abc import Sequence

import aiohttp
from yarl import URL

from prong.engine.config import EngineConfig
from prong.engine.errors import FieldError
from prong.images.addresses import is_public
from prong.images.byte_limits import ByteCount
from prong.jobs import limits
from prong.jobs.messages import SentImage

_HEADERS = {
    "User-Agent": "Prong",
    # Some servers choose the format by this.
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_QUOTED = re.compile(r"[!-~]+")
_NOT_PUBLIC = "it leads to an address that is not public, and ALLOW_PRIVATE_MEDIA is off"
# The first that fits a failure words it.
_PROBLEMS: dict[type[Exception], str] = {
    aiohttp.TooManyRedirects: f"it redirects over {limits.MAX_REDIRECTS} times",
    aiohttp.RedirectClientError: "it redirects to something other than an http or https URL",
    aiohttp.InvalidURL: "it is not a valid URL",
    aiohttp.ClientConnectorDNSError: "its host's name is not known",
    aiohttp.ClientSSLError: "its server's TLS or certificate is not valid",
    aiohttp.ClientConnectorError: "its server cannot be reached",
    aiohttp.ClientError: "its server's reply is broken or cut short",
    ValueError: "it is not a valid URL",
}


async def fetch_all(
    images: Sequence[SentImage], config: EngineConfig, count: ByteCount
) -> dict[str, bytes]:
    """The files by their URLs, fetched together and once each. One failure ends the rest."""
    fetches: dict[str, asyncio.Task[bytes]] = {}
    for image in images:
        if image.source not in fetches:
            fetches[image.source] = asyncio.create_task(_Fetch(image, config, count).run())
    try:
        return dict(zip(fetches, await asyncio.gather(*fetches.values()), strict=True))
    finally:
        for fetch in fetches.values():
            fetch.cancel()


class _Fetch:
    """One URL's fetch, which shares no connection or cookie with another."""

    def __init__(self, image: SentImage, config: EngineConfig, count: ByteCount) -> None:
        self._image, self._config, self._count = image, config, count
        self._met_private_address = False

    async def run(self) -> bytes:
        try:
            async with asyncio.timeout(limits.MAX_FETCH_S), self._session() as session:
                return await self._read(session)
        except TimeoutError:
            problem = f"it took over {limits.MAX_FETCH_S} s"
        except tuple(_PROBLEMS) as error:
            problem = next(words for kind, words in _PROBLEMS.items() if isinstance(error, kind))
            if self._met_private_address and isinstance(error, aiohttp.ClientConnectorError):
                problem = _NOT_PUBLIC
        raise self._failure(problem)

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=self._socket, force_close=True),
            middlewares=[self._to_allowed_host],
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            requote_redirect_url=False,
        )

    async def _read(self, session: aiohttp.ClientSession) -> bytes:
        source, field = self._image.source, self._image.field
        # Quoting a signed URL anew would break its signature.
        url = URL(source, encoded=bool(_QUOTED.fullmatch(source)))
        async with session.get(url, max_redirects=limits.MAX_REDIRECTS + 1) as response:
            if response.status != 200:
                raise self._failure(f"its server answered with status {response.status}")
            self._count.check(response.content_length or 0, field)
            parts = []
            # These come decompressed, a bounded amount at a time.
            async for part in response.content.iter_any():
                self._count.add(len(part), field)
                parts.append(part)
        return b"".join(parts)

    async def _to_allowed_host(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Runs for the first request, and for each redirect."""
        allowed = {*map(_plain_host, self._config.allowed_media_domains)}
        if allowed and _plain_host(request.url.raw_host or "") not in allowed:
            raise self._failure("it leads to a host that is not in ALLOWED_MEDIA_DOMAINS")
        return await send(request)

    def _socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection begins here, with the very address that it will go to."""
        family, kind, protocol, _, (address, *_) = target
        if not (self._config.allow_private_media or is_public(address)):
            self._met_private_address = True
            raise PermissionError
        return socket.socket(family, kind, protocol)

    def _failure(self, problem: str) -> FieldError:
        return FieldError(self._image.field, f"the image's URL was not fetched: {problem}")


def _plain_host(host: str) -> str:
    return host.lower().removesuffix(".")
