"""Runs an app on a socket until it is told to stop."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from vigor_proto.errors import VigorError
from vigor_proto.limits import SERVER_KEEP_ALIVE_S
from vigor_service.logs import configure_logs
from vigor_service.settings import ServerSettings

_log = logging.getLogger(__name__)
_GRACE_S = 2


def serve(settings: ServerSettings, build: Callable[[], FastAPI]) -> None:
    """Binds before it builds, so that a busy port is reported before a model is loaded.

    On SIGTERM, open requests get a short grace, and then the app's lifespan ends.
    """
    configure_logs(settings.log_level)
    with _bind(settings) as listener:
        settings.port = listener.getsockname()[1]
        app = build()
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            # Run here instead, where a failure to start keeps its own message.
            lifespan="off",
            timeout_keep_alive=SERVER_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S,
        )
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(_run(app, uvicorn.Server(config), listener))


async def _run(app: FastAPI, server: uvicorn.Server, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    # The listener closes before the lifespan ends, and an app may need to know of that.
    app.state.is_stopping = lambda: server.should_exit
    # uvicorn raises a signal again once it has stopped. The outer capture takes that, and holds
    # it until the lifespan has ended.
    with server.capture_signals():
        async with app.router.lifespan_context(app):
            _log.info("listening", extra={"host": host, "port": port})
            await server.serve([listener])


def _bind(settings: ServerSettings) -> socket.socket:
    where = f"{settings.host}:{settings.port}"
    try:
        family, *_, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        is_public = not ipaddress.ip_address(address[0]).is_loopback
        if is_public and not (settings.api_key or settings.allow_anonymous):
            raise VigorError(
                f"refusing to bind {where} without a key: "
                "set VIGOR_API_KEY, or pass --allow-anonymous"
            )
        _allow_many_connections()
        listener = socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise VigorError(f"{where} is already in use; choose another --port") from None
        raise VigorError(f"cannot bind {where}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """Each rollout in flight holds a socket, and the usual soft limit is 1,024 or less."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
