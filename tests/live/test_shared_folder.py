"""Whatever is in a run folder, nothing is overwritten and nothing hangs."""

import errno
import os

import pytest

from stepstats import InputError, StepStatsCollector
from stepstats.formats.runlog import coordination, log_file
from stepstats.formats.runlog.daemon_lock import daemon_lock, lock_holders, running_daemon
from stepstats.live import jobs
from stepstats.live.addresses import daemon_address
from stepstats.live.run import Run
from stepstats.live.sampler import Sampler
from tests.standins import nvml
from tests.support.helpers import stepstats
from tests.support.live_helpers import caught_up, until

ADDRESS = "http://127.0.0.1:1/"


def of_another_user(path, _):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    path.write_text(ADDRESS)
    os.chown(path, 54321, 54321)


def writable_by_all(path, _):
    path.write_text(ADDRESS)
    path.chmod(0o666)


PLANTS = {
    "symlink": lambda path, target: path.symlink_to(target),
    "dangling symlink": lambda path, target: path.symlink_to(target.with_name("absent")),
    "hard link": lambda path, target: path.hardlink_to(target),
    "FIFO": lambda path, _: os.mkfifo(path),
    "folder": lambda path, _: path.mkdir(),
    "renamed file": lambda path, _: path.write_text("a thesis"),
    "another user's": of_another_user,
    "writable by all": writable_by_all,
}


@pytest.fixture
def places(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (target := tmp_path / "precious").write_text(ADDRESS)
    yield folder, target
    assert target.read_text() == ADDRESS and not target.with_name("absent").exists()


@pytest.mark.parametrize("kind", PLANTS)
def test_a_strange_lock_file_is_left_alone_and_there_is_still_one_daemon(places, kind):
    folder, target = places
    PLANTS[kind](path := coordination.daemon_file(folder), target)
    before = path.lstat()
    with daemon_lock(folder) as lock:
        lock.publish("http://127.0.0.1:2/")
        assert daemon_address(folder) == "http://127.0.0.1:2/"
        assert lock_holders(running_daemon(folder)[1]) == [os.getpid()]
        with pytest.raises(InputError, match="already has a daemon"), daemon_lock(folder, patience=0):
            pass
    after = path.lstat()
    assert (after.st_ino, after.st_size, after.st_mtime_ns) == (before.st_ino, before.st_size, before.st_mtime_ns)
    assert daemon_address(folder) is None


@pytest.mark.parametrize("kind", ["symlink", "hard link", "another user's", "writable by all"])
def test_an_address_that_others_could_have_written_is_not_believed(places, kind):
    folder, target = places
    PLANTS[kind](path := coordination.daemon_file(folder), target)
    with path.open() as held:
        assert coordination.try_lock(held.fileno())
        assert daemon_address(folder) is None


@pytest.mark.parametrize("kind", ["symlink", "dangling symlink", "hard link", "FIFO"])
def test_a_trace_request_replaces_a_link_and_writes_nothing_through_it(places, kind):
    folder, target = places
    PLANTS[kind](folder / coordination.TRACE_REQUEST, target)
    assert coordination.read_request(folder / coordination.TRACE_REQUEST) == (0, 0)
    coordination.write_request(folder, 4, "ops")
    assert coordination.read_request(folder / coordination.TRACE_REQUEST) == (4, 2)
    assert os.listdir(folder) == [coordination.TRACE_REQUEST]


def test_fifos_and_folders_named_like_logs_hold_up_nothing(tmp_path):
    for suffix in (".steplog", ".samples"):
        os.mkfifo(tmp_path / f"fifo{suffix}")
        (tmp_path / f"folder{suffix}").mkdir()
    (tmp_path / coordination.TRACE_REQUEST).mkdir()
    with StepStatsCollector(tmp_path, level="steps") as stats:
        with stats.step():
            pass
        refused = stepstats("trace", tmp_path, check=False)
    assert refused.returncode == 2 and "cannot write .trace-request" in refused.stderr
    assert [job.step_count for job in caught_up(tmp_path).ranks()] == [1]


@pytest.mark.parametrize("has_room", [True, False])
def test_samples_outlast_a_full_disk_and_a_gap_is_noted(tmp_path, monkeypatch, has_room):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    state = nvml.install(monkeypatch.setattr)
    if not has_room:
        monkeypatch.setattr(log_file, "_MAX_BACKLOG_BYTES", 1)
    with monkeypatch.context() as disk:
        disk.setattr(os, "writev", full)
        sampler = Sampler(Run(tmp_path))
        state.throttle = 0x20
        for _ in range(12):
            sampler.sample_gpus()
        sampler.write()
    sampler.sample_gpus()
    sampler.close()
    run = caught_up(tmp_path)
    assert nvml.CUDA_UUID in run.gpus and run.gpus[nvml.CUDA_UUID]["name"]
    assert "throttling" in [alert.kind for alert in run.alerts]
    assert any("samples were lost" in message for message in run.messages) != has_room


@pytest.mark.slow
def test_a_job_on_another_machine_is_dead_only_when_unlocked_and_silent(tmp_path, monkeypatch):
    with StepStatsCollector(tmp_path / "here", level="steps") as stats:
        with stats.step():
            pass
        [log] = (tmp_path / "here").glob("*.steplog")
        until(lambda: stats._recorder.store.log.unsaved_bytes == 0)
        (copy := tmp_path / "rank0.steplog").write_bytes(log.read_bytes())  # Unlocked, as with local locks.
        os.utime(log, (0, 0))
        until(lambda: log.stat().st_mtime)  # Its log writer shows that it is alive, with nothing to write.
    monkeypatch.setattr(coordination, "machine_id", lambda: "elsewhere")
    monkeypatch.setattr(jobs, "_SILENT_SECONDS", 1000)
    watcher = jobs.Job(copy)
    watcher.poll(100), watcher.poll(100)
    assert watcher.state == "running"
    os.utime(copy, (0, 0))
    watcher.poll(100)
    assert watcher.state == "dead"
