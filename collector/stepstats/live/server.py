"""The daemon's HTTP side: a page, its JSON, and metrics. No path names a file."""

import asyncio
import contextlib
import re
import secrets
import socket
from collections.abc import Iterator
from importlib import resources
from typing import ClassVar

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from stepstats import clock
from stepstats.live.addresses import is_loopback
from stepstats.live.metrics import metrics_text
from stepstats.live.run import Run
from stepstats.live.status import status
from stepstats.ui.status import Status

_STATUS_LIFETIME_NS = 400_000_000
_REQUEST_SECONDS = 5
# Together these keep us far below the usual limit of 1,024 open files.
_MAX_CONNECTIONS, _ACCEPTED_AT_ONCE = 128, 16
_HOST = re.compile(rb"(?:([a-z0-9_.-]+)|\[([0-9a-f.]*:[0-9a-f:.]+)\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_ASSETS = {
    "/": ("live.html", "text/html"),
    "/live.js": ("live.js", "text/javascript"),
    "/live.css": ("live.css", "text/css"),
}


class _Connection(H11Protocol):
    """Uvicorn waits for a request for ever, and takes any number of connections."""

    _deadlines: ClassVar[dict["_Connection", asyncio.TimerHandle]] = {}  # The one that has waited longest is first.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self._deadlines) >= _MAX_CONNECTIONS:
            next(iter(self._deadlines))._drop()  # Refusing the new one instead would lock users out.
        self._start_deadline()

    def on_response_complete(self) -> None:
        if self in self._deadlines:
            self._start_deadline()
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def _start_deadline(self) -> None:
        self._cancel_deadline()
        self._deadlines[self] = self.loop.call_later(_REQUEST_SECONDS, self._expire)

    def _cancel_deadline(self) -> None:
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()

    def _expire(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._start_deadline()  # The delay is ours, as when the run folder is slow.
        else:
            self._drop()

    def _drop(self) -> None:
        self._cancel_deadline()
        self.transport.abort()


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for the kernel's queue and for what it accepts at once.
            listener.listen(socket.SOMAXCONN)

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second. Ours ends by being cancelled."""
        await anyio.sleep_forever()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(run: Run, listener: socket.socket, token: str | None) -> None:
    config = uvicorn.Config(
        _checking_hosts(_application(run, token), is_local_only=token is None),
        http=_Connection,
        backlog=_ACCEPTED_AT_ONCE,
        ws="none",
        lifespan="off",
        log_level="error",
        proxy_headers=False,
    )
    await _Server(config).serve([listener])


def _checking_hosts(application: ASGIApp, *, is_local_only: bool) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        hosts = [value for name, value in scope["headers"] if name == b"host"]
        found = _HOST.fullmatch(hosts[0]) if len(hosts) == 1 else None
        answer = application
        if found is None or int(found[3] or 0) > 65535:
            answer = PlainTextResponse("The Host header is missing or malformed.\n", 400, _HEADERS)
        elif is_local_only and not is_loopback((found[1] or found[2]).decode().lower()):
            # Another site's page could otherwise reach us through a name that it points at 127.0.0.1.
            answer = PlainTextResponse("This daemon answers only to localhost.\n", 421, _HEADERS)
        await answer(scope, receive, send)

    return check


def _application(run: Run, token: str | None) -> Starlette:
    cached: tuple[int, Status] | None = None

    def current_status() -> Status:
        nonlocal cached
        if cached is None or clock.now() > cached[0]:
            cached = clock.now() + _STATUS_LIFETIME_NS, status(run)
        return cached[1]

    async def answer(request: Request) -> Response:
        """It is async, since Starlette would give a plain function a thread."""
        path = request.scope["path"]
        if path in _ASSETS:  # They hold nothing of the run.
            name, media_type = _ASSETS[path]
            return Response(resources.files("stepstats.ui").joinpath(name).read_bytes(), 200, _HEADERS, media_type)
        given = request.headers.get("authorization", "").encode()
        if token is not None and not secrets.compare_digest(given, f"Bearer {token}".encode()):
            return PlainTextResponse("The token is missing or wrong.\n", 401, _HEADERS | {"WWW-Authenticate": "Bearer"})
        if path == "/metrics":
            body = metrics_text(status(run), run.alert_counts)
            return Response(body, 200, _HEADERS, "text/plain; version=0.0.4")
        return JSONResponse(_page_data(current_status()), 200, _HEADERS)

    return Starlette(routes=[Route(path, answer) for path in (*_ASSETS, "/metrics", "/status.json")])


def _page_data(current: Status) -> dict[str, object]:
    """The status, and its lines and tables as text, so that the page shows a figure just as the terminal does."""
    tables = [table.to_text_json() for table in current.tables()]
    return {**msgspec.to_builtins(current), "facts": current.facts(), "tables": tables}
