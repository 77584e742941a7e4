"""The socket of the live page, which `stepstats daemon` opens, or `stepstats run` opens for it."""

import os
import socket
from collections.abc import Callable

import click

from stepstats.errors import InputError

DEFAULT_PORT = 8737
LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "STEPSTATS_TOKEN"

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"Of the live page.  [default: {DEFAULT_PORT}, or else any that is free]",
)


def listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0)
        raise InputError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}") from error


def address_of(listener: socket.socket, host: str) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"


def redirect(listener: socket.socket, address: str, is_wanted: Callable[[], bool]) -> None:
    """Sends every browser on to another daemon's address, for as long as that is wanted."""
    import http.server

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 1

        def do_GET(self) -> None:
            self.send_response(307)
            self.send_header("Location", address)
            self.end_headers()

    server = http.server.HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket, server.timeout = listener, 0.5
    while is_wanted():
        server.handle_request()
