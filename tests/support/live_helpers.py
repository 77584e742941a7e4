import contextlib
import json
import subprocess
import sys
import textwrap
import time
import urllib.request

from stepstats.live.run import Run
from tests.support.helpers import environment

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_WITH_GPUS = "from tests.standins import nvml; nvml.install().throttle = {}; from stepstats.cli import main; main()"


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def get(url, **headers):
    with _opener.open(urllib.request.Request(url, headers=headers), timeout=20) as response:
        return response.read().decode()


@contextlib.contextmanager
def python(*arguments, **options):
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], **{"env": environment(), "text": True} | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def job(code, *arguments, **options):
    return python("-c", textwrap.dedent(code), *arguments, **options)


@contextlib.contextmanager
def daemon(folder, *options, throttle=0, **variables):
    arguments = "-c", _WITH_GPUS.format(throttle), "daemon", folder, "--port", 0, *options
    with python(*arguments, stderr=subprocess.PIPE, env=environment(**variables)) as process:
        process.url = process.stderr.readline().split()[-1]
        process.status = lambda: json.loads(get(process.url + "status.json"))
        yield process


def caught_up(folder):
    run = Run(folder)
    while run.poll() or run.is_behind:
        pass
    return run


def alerts_of(folder):
    return [(alert.kind, alert.subject) for alert in caught_up(folder).alerts]
