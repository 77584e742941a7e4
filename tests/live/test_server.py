"""The daemon's server, with clients that misbehave."""

import contextlib
import resource
import socket
import urllib.parse

import pytest

from tests.support.live_helpers import daemon


def connect(watcher):
    return socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(watcher.url).port), timeout=30)


def test_malformed_hosts_are_refused_on_every_path(tmp_path):
    def code(host, path="/status.json"):
        with connect(watcher) as link, link.makefile("rb") as answer:
            link.sendall(f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            return int(answer.readline().split()[1])

    malformed = "", "a.test@localhost", "localhost/a.test", "localhost:x", "localhost:99999", "[::1", "localhost a", "é"
    with daemon(tmp_path) as watcher:
        assert {code(host, path) for host in malformed for path in ("/status.json", "/metrics/")} == {400}
        assert {code(host) for host in ("localhost.a.test", "127.0.0.1.a.test")} == {421}
        assert {code(host) for host in ("LOCALHOST", "127.0.0.1:80", "[::1]:8737")} == {200}


@pytest.mark.slow
def test_idle_connections_lock_nobody_out_and_half_a_request_times_out(tmp_path):
    with daemon(tmp_path) as watcher, contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.prlimit(watcher.pid, resource.RLIMIT_NOFILE, (256, 256))
        watcher.status()
        links = [stack.enter_context(connect(watcher)) for _ in range(1100)]
        links[-1].sendall(b"GET / HTTP/1.1\r\nHost: loc")
        assert watcher.status()["ranks"] == []
        with contextlib.suppress(ConnectionResetError):
            assert links[-1].recv(1) == b""
        watcher.terminate()
        assert watcher.wait(20) == 0 and "Too many open files" not in watcher.stderr.read()
