"""The server's life: listen, load, answer, and exit when told to or when the engine fails."""

import asyncio
import ipaddress
import logging
import signal
from contextlib import suppress

from aiohttp import web

from prong.config.settings import Settings
from prong.engine.errors import StartupError
from prong.server.cors import Cors
from prong.server.routes import HttpRoutes
from prong.service.load_log import start_load_log
from prong.service.lull import load_tower_in_a_lull
from prong.service.startup import start_engine
from prong.service.watchdog import Watchdog, abandon, exit_now

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_HEALTH_INTERVAL_S = 0.05
# How long calls get to finish after SIGTERM, and to send their errors once the engine is lost.
_DRAIN_S = 3600.0
_LAST_WRITES_S = 2.0
_BACKLOG = 2048
_USUAL_PORT, _LOAD_BALANCER_PORT = 8000, 80


def run_server(settings: Settings, *, on_platform: bool) -> None:
    """Serves until stopped. `on_platform`: behind RunPod's load balancer, which checks keys."""
    if not on_platform:
        require_key(settings)
    elif _is_open_unasked(settings):
        logger.warning(
            "Serving with no API_KEY, since RUNPOD_ENDPOINT_ID says that RunPod's load balancer "
            "checks keys. If this is a pod, anyone who reaches it can use the model: set API_KEY"
        )
    asyncio.run(_serve(settings, on_platform))


def require_key(settings: Settings) -> None:
    """Raises StartupError if other machines could use the server, and nobody has asked for that."""
    if _is_open_unasked(settings):
        raise StartupError(
            f"API_KEY: is required, since others can reach HOST={settings.host}; "
            "set it, or set ALLOW_NO_API_KEY=true to let anyone use the model"
        )


def choose_port(settings: Settings, on_platform: bool) -> int:
    usual = _LOAD_BALANCER_PORT if on_platform else _USUAL_PORT
    return usual if settings.port is None else settings.port


def _is_open_unasked(settings: Settings) -> bool:
    return not (settings.api_key or settings.allow_no_api_key or _is_loopback(settings.host))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _serve(settings: Settings, on_platform: bool) -> None:
    config = settings.engine_config(on_platform=on_platform)
    port = choose_port(settings, on_platform)
    allowed = settings.allowed_origins, settings.allowed_methods, settings.allowed_headers
    routes = HttpRoutes(settings.api_key, Cors(*allowed, settings.allow_credentials))
    runner = await _listen(routes.app(), settings.host, port, "PORT")
    if settings.port_health not in (None, port):
        await _listen(routes.health_app(), settings.host, settings.port_health, "PORT_HEALTH")
    host, port = runner.addresses[0][:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("Listening on %s", url)

    engine = await asyncio.to_thread(start_engine, config)
    await routes.ready(engine, settings.serving())
    start_load_log(engine)
    load_tower_in_a_lull(engine)
    told_to_stop = _watch_signals()
    logger.info("Ready: OpenAI clients can use %s/v1", url)

    async def drain() -> None:
        await told_to_stop.wait()
        await runner.cleanup()

    watchdog, draining = Watchdog(engine), asyncio.create_task(drain())
    while not (fault := watchdog.find_fault()) and not draining.done():
        await asyncio.wait([draining], timeout=_HEALTH_INTERVAL_S)
    if fault:
        routes.is_lost = True
        told_to_stop.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(draining, _LAST_WRITES_S)
        abandon(fault)
    engine.close()


async def _listen(app: web.Application, host: str, port: int | None, name: str) -> web.AppRunner:
    # Cancelling a handler whose client has left is what aborts its job.
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_S
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"{name}: cannot listen on {host}:{port} ({error}); check HOST and {name}"
        ) from None
    return runner


def _watch_signals() -> asyncio.Event:
    """The first signal sets the event; a second ends the process at once."""
    loop, received = asyncio.get_running_loop(), asyncio.Event()

    def receive() -> None:
        logger.info("Stopping once the running calls have finished")
        received.set()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, exit_now, 128 + number)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, receive)
    return received
