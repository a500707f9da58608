"""A failure is raised with its path and cause, loses nothing, and does not last."""

import contextlib
import itertools
import linecache
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.kills import kill_trials
from lightning_fp8 import CheckpointError, SharedMemoryCheckpointIO
from lightning_fp8.checkpoint import arena, files, memory
from lightning_fp8.checkpoint.jobs import Job
from tests.support.writers import run_script

BIG = {"weight": torch.ones(1 << 20)}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def old(io, tmp_path):
    io.save_checkpoint({"old": 1}, tmp_path / "old.ckpt")
    io.wait()
    return tmp_path / "old.ckpt"


def writer_of(io):
    return io.checkpointer._queue.start_writer()[0]


def test_removal_waits_for_the_save(slow_disk, io, old, tmp_path):
    io.save_checkpoint(BIG, tmp_path / "new.ckpt")
    io.remove_checkpoint(old)
    assert names(tmp_path) == ["old.ckpt"]
    io.wait()
    assert names(tmp_path) == ["new.ckpt"]


@pytest.mark.parametrize("name", ["new.ckpt", "old.ckpt"])
@pytest.mark.parametrize("fault", ["File too large", "the writer process died .signal 9"])
def test_a_failed_save_drops_the_removal(slow_disk, io, old, tmp_path, fault, name):
    io.save_checkpoint(BIG, tmp_path / name)
    io.remove_checkpoint(old)
    if "died" in fault:
        writer_of(io).kill()
    else:
        resource.prlimit(writer_of(io).pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(CheckpointError, match=f"write checkpoint {tmp_path / name}: .*{fault}"):
        io.wait()
    assert names(tmp_path) == ["old.ckpt"]
    assert io.load_checkpoint(old) == {"old": 1}

    io.save_checkpoint({"later": 1}, tmp_path / "later.ckpt")
    io.remove_checkpoint(old)
    io.wait()
    assert names(tmp_path) == ["later.ckpt"]


@pytest.mark.parametrize("call", ["save", "remove", "load", "teardown"])
def test_the_next_call_raises(slow_disk, io, old, tmp_path, call):
    io.save_checkpoint(BIG, old / "under a file.ckpt")
    io.checkpointer.drain()
    calls = {
        "save": lambda: io.save_checkpoint(BIG, tmp_path / "next.ckpt"),
        "remove": lambda: io.remove_checkpoint(old),
        "load": lambda: io.load_checkpoint(old),
        "teardown": io.teardown,
    }
    with pytest.raises(CheckpointError, match=r"under a file\.ckpt"):
        calls[call]()
    assert names(tmp_path) == ["next.ckpt"] * (call == "save") + ["old.ckpt"]


def test_a_new_writer_does_not_remove_what_the_dead_one_failed_to_replace(slow_disk, io, old):
    io.save_checkpoint(BIG, old.with_name("new.ckpt"))
    writer_of(io).kill()
    writer_of(io).wait()
    with pytest.raises(CheckpointError, match="died"):
        io.checkpointer._queue.submit(files.Location(str(old)))  # as if it died after the check
    assert old.exists()


def test_a_writer_that_died_idle_is_replaced(io, old):
    writer_of(io).kill()
    writer_of(io).wait()
    io.save_checkpoint({"new": 1}, old)
    assert io.load_checkpoint(old) == {"new": 1}


def test_the_writer_outlives_signals_meant_for_the_trainer(io, tmp_path):
    io.save_checkpoint(BIG, tmp_path / "a.ckpt")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        writer_of(io).send_signal(number)
    assert io.load_checkpoint(tmp_path / "a.ckpt")["weight"].all()


def test_a_state_that_cannot_be_pickled_fails_at_once(io, old):
    with pytest.raises(Exception, match="lambda"):
        io.save_checkpoint({"function": lambda: 1}, old)
    assert io.load_checkpoint(old) == {"old": 1}


@pytest.mark.parametrize("handler", ["saves", "interrupts"])
def test_a_signal_can_break_into_a_waiting_save(slow_disk, io, tmp_path, monkeypatch, handler):
    def handle(*_):
        if handler == "interrupts":
            raise KeyboardInterrupt
        io.save_checkpoint({"nested": torch.ones(2)}, tmp_path / "nested.ckpt")
        assert names(tmp_path) == ["first.ckpt", "nested.ckpt"]

    def signal_once(job, block, answer=Job.answer):
        if block:
            monkeypatch.setattr(Job, "answer", answer)
            handle()
        return answer(job, block)

    weight = torch.zeros(1 << 22)
    io.save_checkpoint({"weight": weight}, tmp_path / "first.ckpt")
    monkeypatch.setattr(Job, "answer", signal_once)
    if handler == "interrupts":
        with pytest.raises(KeyboardInterrupt):
            io.save_checkpoint({"weight": weight + 2}, tmp_path / "second.ckpt")
    io.save_checkpoint({"weight": weight + 1}, tmp_path / "second.ckpt")
    assert (io.load_checkpoint(tmp_path / "first.ckpt")["weight"] == 0).all()
    assert (io.load_checkpoint(tmp_path / "second.ckpt")["weight"] == 1).all()


@pytest.mark.parametrize("handler", ["saves", "interrupts"])
def test_a_signal_at_any_line_of_a_save_does_no_harm(io, tmp_path, handler):
    def handle():
        if handler == "interrupts":
            raise KeyboardInterrupt
        io.save_checkpoint({}, tmp_path / "nested.ckpt")
        io.wait()

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.endswith(("jobs.py", "checkpointer.py", "staging.py")):
            return None
        # Python runs no handler between the end of a `with` block and its exit.
        if event == "line" and "with " not in linecache.getline(
            frame.f_code.co_filename, frame.f_lineno
        ):
            lines += 1
            if lines == stop:
                handle()
        return trace

    weight, tracer = torch.zeros(1000), sys.gettrace()
    for stop in itertools.count(1):
        io.save_checkpoint({"weight": weight.fill_(stop)}, tmp_path / "a.ckpt")
        io.save_checkpoint({}, tmp_path / "old.ckpt")
        io.wait()
        lines = 0
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            io.save_checkpoint({"weight": weight}, tmp_path / "a.ckpt")
        sys.settrace(tracer)
        io.save_checkpoint({"weight": -weight}, tmp_path / "b.ckpt")
        io.remove_checkpoint(tmp_path / "old.ckpt")
        assert (io.load_checkpoint(tmp_path / "a.ckpt")["weight"] == stop).all()
        assert not (tmp_path / "old.ckpt").exists()
        if lines < stop:
            break
    assert stop > 50


def test_a_file_is_synced_before_it_gets_its_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "new" / "a.ckpt", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    with files.replacing(files.Location(str(path))) as file:
        file.write(b"abc")
    expected = [(path, False), (path.parent, True), (tmp_path, True)]
    assert [(s.st_ino, named) for s, named in synced] == [(p.stat().st_ino, n) for p, n in expected]
    assert synced[0][0].st_size == 3


def test_only_stale_temporary_files_are_removed(io, tmp_path):
    dead = subprocess.Popen(["true"])
    dead.wait()
    owners = [f"{files._host()}-{dead.pid}", "far-2", f"{files._host()}-{os.getpid()}", "far-1"]
    paths = [tmp_path / f".lightning_fp8-{owner}-ab.partial" for owner in owners]
    for path in paths:
        path.touch()
    os.utime(paths[1], (0, time.time() - files.STALE_SECONDS - 1))
    io.save_checkpoint({}, tmp_path / "a.ckpt")
    io.wait()
    assert [path.exists() for path in paths] == [False, False, True, True]


def test_too_little_memory_is_a_clear_error(io, old, monkeypatch):
    monkeypatch.setattr(arena, "available_bytes", lambda: 30_000_000)
    with pytest.raises(MemoryError, match=r"takes 78 MB.*only 30 MB.*save_weights_only"):
        io.save_checkpoint({"weight": torch.ones(1 << 24)}, old)
    assert io.load_checkpoint(old) == {"old": 1}
    io.save_checkpoint(BIG, old)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/hidden", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts(tmp_path, line, folder, limit, usage, prefix):
    texts = {
        "proc/meminfo": "MemAvailable: 9 kB\n",
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{limit}": "5000\n",
        f"sys/fs/cgroup/{folder}/{usage}": "4000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"{prefix}active_file 1\n{prefix}inactive_file 20\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_bytes(tmp_path) == 1021


def test_bad_options_are_refused(io, tmp_path):
    with pytest.raises(TypeError, match="overlap must be True or False"):
        SharedMemoryCheckpointIO(overlap="no")
    with pytest.raises(TypeError, match="storage_options are for URLs"):
        io.save_checkpoint({}, tmp_path / "a.ckpt", storage_options={"key": 1})


def test_in_a_container_with_a_full_disk_and_a_small_dev_shm(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("this system gives users no mount namespace")
    # The inner `unshare` gives up the right to write anywhere.
    mounts = """mkdir small locked && chmod 500 locked && mount -t tmpfs -o size=1m none small &&
        mount -t tmpfs -o size=64m none /dev/shm && exec unshare -U "$@" """
    code = """
        import os, torch
        from lightning_fp8 import CheckpointError, SharedMemoryCheckpointIO

        io, big = SharedMemoryCheckpointIO(), {"weight": torch.ones(25_000_000)}
        io.save_checkpoint({"old": 1}, "small/a.ckpt")
        for path in ("small/a.ckpt", "locked/a.ckpt", "a.ckpt"):
            try:
                io.save_checkpoint(big, path)
                print(len(io.load_checkpoint(path)["weight"]))
            except CheckpointError as error:
                print(error)
        print(os.listdir("small"), io.load_checkpoint("small/a.ckpt"))
    """
    run = run_script(code, tmp_path, before=["unshare", "-Urm", "sh", "-c", mounts, "sh"])
    assert run.returncode == 0, run.stderr
    full, locked, large, left = run.stdout.splitlines()
    assert "small/a.ckpt: OSError: [Errno 28] No space left" in full
    assert "locked/a.ckpt: PermissionError" in locked
    assert (large, left) == ("25000000", "['a.ckpt'] {'old': 1}")


def test_exit_waits_in_scripts_forks_and_exit_handlers(tmp_path):
    code = """
        import atexit, multiprocessing, os, signal, subprocess

        def save(name):
            io.save_checkpoint({"custom": Custom(), "weight": torch.ones(9)}, name)

        def save_slowly(name):
            writer = io.checkpointer._queue.start_writer()[0]
            writer.send_signal(signal.SIGSTOP)
            wake = ["sh", "-c", f"sleep 1; kill -CONT {writer.pid}"]
            subprocess.Popen(wake, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            save(name)

        atexit.register(lambda: print(sorted(os.listdir("out"))))
        atexit.register(save, "out/handler")
        atexit.register(lambda: print(sorted(os.listdir("out"))))
        import torch
        from lightning_fp8 import SharedMemoryCheckpointIO

        class Custom:
            pass

        io = SharedMemoryCheckpointIO()
        save("out/before fork")
        child = multiprocessing.get_context("fork").Process(target=save_slowly, args=["out/fork"])
        child.start()
        child.join()
        print(os.path.exists("out/fork"))
        save_slowly("out/exit")
    """
    (tmp_path / "zipfile.py").write_text("raise SystemExit('the writer imported a user file')")
    run = run_script(code, tmp_path, env={**os.environ, "PYTHONSAFEPATH": "1"})
    waited = ["before fork", "exit", "fork"]
    assert run.stdout.splitlines() == ["True", str(waited), str([*waited, "handler"])], run.stderr


def test_kills_at_random_moments_lose_nothing(tmp_path):
    outcomes = kill_trials(tmp_path, trials=9, seed=1)
    assert outcomes["passed"] == 9
