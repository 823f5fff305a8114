"""Keeps the pool in step with the replicas' flags and with DNS."""

import asyncio
import logging
import socket
from urllib.parse import urlsplit

from vigor_allocator.pool.reconcile.hands import Lead
from vigor_allocator.pool.shared.state import Source, State
from vigor_proto.policy import MAX_ENGINES

_log = logging.getLogger(__name__)
_EVERY_S = 2.0


async def discover(lead: Lead) -> None:
    settings = lead.connections.settings
    while True:
        if settings.engine:
            await lead.update(lambda state: _keep_only(state, "flag", _flagged(lead)))
        if settings.engine_dns:
            await _follow_dns(lead, settings.engine_dns)
        await asyncio.sleep(_EVERY_S)


def _flagged(lead: Lead) -> set[str]:
    """Redis outlives a deployment, and must not keep the engines of its old flags."""
    return {url for report in lead.view.reports for url in report.flagged}


async def _follow_dns(lead: Lead, names: list[str]) -> None:
    try:
        urls = {url for name in names for url in await _resolve(name)}
    except (OSError, UnicodeError) as error:
        _log.warning("cannot resolve --engine-dns, so the pool stays as it is: %r", error)
        return

    def change(state: State) -> None:
        _keep_only(state, "dns", urls)
        for url in sorted(urls)[:MAX_ENGINES]:
            state.add(url, "dns")

    await lead.update(change)


async def _resolve(url: str) -> list[str]:
    parts = urlsplit(url)
    try:
        async with asyncio.timeout(30):
            found = await asyncio.get_running_loop().getaddrinfo(
                parts.hostname, None, type=socket.SOCK_STREAM
            )
    except socket.gaierror as error:
        # A headless Service with no ready pod has no name.
        if error.errno == socket.EAI_NONAME:
            return []
        raise
    # A dual-stack engine has an address in each family, and must count once.
    hosts = [str(address[0]) for family, *_, address in found if family == socket.AF_INET]
    hosts = hosts or [f"[{address[0]}]" for *_, address in found]
    port = f":{parts.port}" if parts.port else ""
    return [f"{parts.scheme}://{host}{port}{parts.path}" for host in hosts]


def _keep_only(state: State, source: Source, urls: set[str]) -> None:
    # A paused engine may fail its readiness probe, and so leave DNS for a while.
    for id, member in state.in_state("joining", "ready", "out").items():
        if member.source == source and member.url not in urls:
            del state.members[id]
