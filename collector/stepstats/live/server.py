"""The daemon's HTTP side: a page, its JSON, and metrics. No path names a file."""

import contextlib
import secrets
import socket
from collections.abc import Iterator
from importlib import resources

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from stepstats import clock
from stepstats.live.addresses import is_loopback
from stepstats.live.metrics import metrics_text
from stepstats.live.run import Run
from stepstats.live.status import status
from stepstats.ui.status import Status

_STATUS_LIFETIME_NS = 400_000_000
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


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second. Ours ends by being cancelled."""
        await anyio.sleep_forever()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(run: Run, listener: socket.socket, token: str | None) -> None:
    config = uvicorn.Config(
        _application(run, token), http="h11", ws="none", lifespan="off", log_level="error", proxy_headers=False
    )
    await _Server(config).serve([listener])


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
        if token is None and not is_loopback(request.url.hostname or ""):
            # Another site's page could otherwise reach us through a name that it points at 127.0.0.1.
            return PlainTextResponse("This daemon answers only to localhost.\n", 421, _HEADERS)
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
