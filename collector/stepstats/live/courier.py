"""Delivers alerts to a webhook or a command. The daemon runs this file as a script, so that it never waits for either.

Standard input has one alert on each line, as JSON. The reason for each failure goes to standard output. A webhook's
URL is often its password, so no reason quotes the URL, or the text of an exception, which may contain it.
"""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from typing import Any, NoReturn

URL_VARIABLE, COMMAND_VARIABLE = "STEPSTATS_ALERT_URL", "STEPSTATS_ALERT_COMMAND"
_SECONDS_FOR_EACH = 20


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """An alert goes only where the user has said."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def is_web_address(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _post(url: str, alert: dict[str, Any]) -> None:
    # Chat services show `text`, and would turn a name such as <!channel> into a mention or a link.
    escaped = alert["text"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body: dict[str, Any] = alert | {"text": escaped, "mrkdwn": False, "allowed_mentions": {"parse": []}}
    headers = {"Content-Type": "application/json", "User-Agent": "stepstats"}
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    urllib.request.build_opener(_NoRedirects).open(request).close()


def _run(command: str, alert: dict[str, Any]) -> None:
    """The alert is never part of the command line, so the shell cannot take its text for code."""
    with subprocess.Popen(
        ["/bin/sh", "-c", command],
        env=os.environ | {"STEPSTATS_ALERT_TEXT": alert["text"]},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(json.dumps(alert).encode() + b"\n")
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "")


def _reason(error: BaseException | str) -> str:
    if isinstance(error, urllib.error.HTTPError):
        return f"it answered with status {error.code}"
    if isinstance(error, urllib.error.URLError):
        return _reason(error.reason)
    if isinstance(error, subprocess.CalledProcessError):
        return f"it ended with status {error.returncode}"
    if isinstance(error, TimeoutError):
        return f"it took more than {_SECONDS_FOR_EACH} s"
    return type(error).__name__


def _time_out(*_: object) -> NoReturn:
    raise TimeoutError


def _main(variable: str) -> None:
    deliver, destination = _post if variable == URL_VARIABLE else _run, os.environ[variable]
    os.environ.pop(URL_VARIABLE, None)
    signal.signal(signal.SIGALRM, _time_out)  # A socket's own timeout would not stop an answer that trickles in.
    for line in sys.stdin:
        signal.alarm(_SECONDS_FOR_EACH)
        try:
            deliver(destination, json.loads(line))
        except Exception as error:
            print(_reason(error), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _main(sys.argv[1])
