"""Kills a saving process, its writer or both at seeded moments, and checks what is left."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch

from lightning_fp8 import CheckpointError, SharedMemoryCheckpointIO

VICTIMS = ("trainer", "writer", "both")


def save_forever(folder: Path, confirmed: Connection) -> None:
    """As ModelCheckpoint does: a new file, the removal of the one before, and last.ckpt."""
    torch.set_num_threads(1)
    io, tensors = SharedMemoryCheckpointIO(), [torch.empty(size) for size in (7, 1 << 22, 1000)]
    try:
        for step in itertools.count():
            state = {"step": step, "tensors": [tensor.fill_(step) for tensor in tensors]}
            io.save_checkpoint(state, folder / f"{step}.ckpt")
            io.remove_checkpoint(folder / f"{step - 1}.ckpt")
            io.save_checkpoint(state, folder / "last.ckpt")
            if step % 3 == 0:
                io.wait()
                confirmed.send(step)
    except CheckpointError:
        pass


def check_files(folder: Path, confirmed: int) -> None:
    io, steps = SharedMemoryCheckpointIO(), {}
    for path in folder.glob("*.ckpt"):
        state = io.load_checkpoint(path)
        assert all((tensor == state["step"]).all() for tensor in state["tensors"]), path
        steps[path.stem] = state["step"]
    assert steps.pop("last") >= confirmed
    assert max(steps.values()) >= confirmed
    io.save_checkpoint({}, folder / "next.ckpt")
    io.teardown()
    assert all(path.suffix == ".ckpt" for path in folder.iterdir())


def await_end(process: psutil.Process) -> None:
    """Its end frees the arena too, which has no name and no other user."""
    deadline = time.monotonic() + 60
    while os.path.exists(f"/proc/{process.pid}/exe"):
        assert time.monotonic() < deadline, f"{process} was left behind"
        time.sleep(0.01)


def kill_trials(root: Path, trials: int, seed: int) -> Counter[str]:
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["lightning_fp8", "transformers.models.llama.modeling_llama"])
    outcomes: Counter[str] = Counter()
    for victim in itertools.islice(itertools.cycle(VICTIMS), trials):
        with tempfile.TemporaryDirectory(dir=root) as name:
            folder, (receiver, sender) = Path(name), context.Pipe(duplex=False)
            process = context.Process(target=save_forever, args=(folder, sender), daemon=True)
            process.start()
            sender.close()
            confirmed = receiver.recv()
            trainer = psutil.Process(process.pid)
            (writer,) = trainer.children()
            time.sleep(rng.uniform(0, 0.3))
            for target in {"trainer": [trainer], "writer": [writer]}.get(victim, [trainer, writer]):
                target.kill()
            if victim == "writer":  # the trainer raises, or goes on if the writer was idle
                process.join(0.5)
                outcomes["writer's death raised"] += process.exitcode == 0
                writers = [writer] if process.exitcode == 0 else _stop(trainer)
            else:
                writers = [writer]
            for ended in (trainer, *writers):
                await_end(ended)
            confirmed = max([confirmed, *_rest(receiver)])
            outcomes[f"killed {victim}"] += 1
            outcomes["left a partial file"] += any(folder.glob(".*.partial"))
            check_files(folder, confirmed)
            outcomes["passed"] += 1
    return outcomes


def _stop(trainer: psutil.Process) -> list[psutil.Process]:
    try:
        children = trainer.children()
        trainer.kill()
    except psutil.NoSuchProcess:
        return []
    return children


def _rest(receiver: Connection) -> list[int]:
    steps = []
    try:
        while True:
            steps.append(receiver.recv())
    except EOFError:
        return steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(json.dumps(kill_trials(Path(tempfile.gettempdir()), args.trials, args.seed), indent=1))
