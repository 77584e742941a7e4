import base64
import http.server
import json
import threading

import psutil
import pytest

from stepstats import clock
from stepstats.analysis.alerts import Alert
from stepstats.live.courier import COMMAND_VARIABLE, URL_VARIABLE
from stepstats.live.notifier import Notifier
from stepstats.live.run import Run
from tests.support.live_helpers import caught_up, daemon, job, until

SECRET = "s3cr3t-path"
JOB = """
import sys, time
from stepstats import StepStatsCollector
stats = StepStatsCollector(sys.argv[1], level="steps", frameworks=False)
while True:
    with stats.step():
        time.sleep(0.05)
"""


@pytest.fixture
def webhook(monkeypatch):
    """It keeps each request, and answers with `status` once `may_answer` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            server.may_answer.wait()
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.may_answer = [], 200, threading.Event()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv(URL_VARIABLE, f"http://me:pass%21@127.0.0.1:{server.server_port}/{SECRET}")
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        yield server
        server.may_answer.set()
        server.shutdown()
        thread.join()


def deliver(folder, *alerts):
    """Returns the messages about failures."""
    run, messages = Run(folder), []
    notifier = Notifier(run, messages.append)
    run.raise_alerts(alerts)
    until(lambda: notifier.send() or not any(each._courier for each in notifier._destinations))
    return messages


def test_a_webhook_and_a_command_get_each_new_alert_once_and_as_text(tmp_path, webhook, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(COMMAND_VARIABLE, f'cat >> json; printf %s "$STEPSTATS_ALERT_TEXT${URL_VARIABLE}" >> text')
    webhook.may_answer.set()
    name = '<!channel> $(touch made) "; `touch made`\n'
    slow = [Alert("regression", rank, 7, name, f"{name} grew", clock.now()) for rank in (0, 1)]
    assert deliver(tmp_path / "a", *slow, Alert("leak", 0, 1, "host", "long ago", clock.now() - 10**13)) == []

    [(path, headers, posted)] = webhook.requests
    assert (path, base64.b64decode(headers["Authorization"].split()[1])) == (f"/{SECRET}", b"me:pass!")
    assert (posted["kind"], posted["ranks"], posted["step"], posted["subject"]) == ("regression", [0, 1], 7, name)
    assert "&lt;!channel&gt;" in posted["text"]
    assert json.loads((tmp_path / "json").read_text())["message"] == f"{name} grew"
    assert (tmp_path / "text").read_text() == f"stepstats, a: regression: {name[:-1]}\\n grew"
    assert not (tmp_path / "made").exists()


def test_a_failure_is_reported_without_the_url(tmp_path, webhook, monkeypatch):
    alert = Alert("leak", 0, 1, "host", "it grows", clock.now())
    webhook.status = 302
    webhook.may_answer.set()
    monkeypatch.setenv(COMMAND_VARIABLE, "exit 3")
    assert sorted(deliver(tmp_path, alert)) == [
        f"an alert was not delivered to {COMMAND_VARIABLE}: it ended with status 3",
        f"an alert was not delivered to {URL_VARIABLE}: it answered with status 302",
    ]
    monkeypatch.delenv(COMMAND_VARIABLE)
    for url, cause in ((f"http://127.0.0.1:{webhook.server_port}/a {SECRET}", "InvalidURL"), (SECRET, "not an http")):
        monkeypatch.setenv(URL_VARIABLE, url)
        [message] = deliver(tmp_path, alert)
        assert cause in message and SECRET not in message


@pytest.mark.slow
def test_the_daemon_goes_on_while_a_webhook_does_not_answer(tmp_path, webhook):
    webhook.status = 500
    with daemon(tmp_path) as watcher:
        with job(JOB, tmp_path):
            until(lambda: any(each.step_count for each in caught_up(tmp_path).jobs.values()))
            until(lambda: watcher.status()["ranks"])
        until(lambda: webhook.requests)
        assert webhook.requests[0][2]["kind"] == "dead process"
        assert "dead process" in json.dumps(watcher.status())
        assert psutil.Process(watcher.pid).num_threads() == 1
        webhook.may_answer.set()
        until(lambda: any("status 500" in message for message in caught_up(tmp_path).messages))
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
