"""What a checkpoint costs a training loop, beside Lightning's plugins and torch's `async_save`."""

import argparse
import json
import logging
import os
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.checkpoint_savers import CONTENDERS, PLUGINS, saver
from benchmarks.isolation import preload, run_isolated
from benchmarks.timing import milliseconds, now, rounded

# The number of tensors, and the bytes in each.
STATES = {
    "100 MB": (25, 4_000_000),
    "1 GB": (100, 10_000_000),
    "5 GB": (250, 20_000_000),
    "10,000 small": (10_000, 4096),
}


def python_bound_step(x: torch.Tensor) -> None:
    """Stands for the launches of a training step, which need the interpreter's lock."""
    for _ in range(50):
        x.add_(1)


def run_loop(ended: Callable[[], bool]) -> tuple[int, float]:
    x, steps, start = torch.zeros(8), 0, time.perf_counter()
    while not ended():
        for _ in range(10):
            python_bound_step(x)
        steps += 1
    return steps, time.perf_counter() - start


def idle_step_seconds() -> float:
    deadline = time.perf_counter() + 0.25
    steps, seconds = run_loop(lambda: time.perf_counter() > deadline)
    return seconds / steps


def used_bytes() -> int:
    """Of the whole machine, so that every helper process counts. The page cache does not."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(1024 * int(words[1]) for words in lines if words[0] in ("AnonPages:", "Shmem:"))


def peak_used_bytes(work: Callable[[], object]) -> int:
    worker, peak = threading.Thread(target=work), 0
    worker.start()
    while worker.is_alive():
        peak = max(peak, used_bytes())
        time.sleep(0.005)
    return peak


def save_cost(device: str, contender: str, shape: tuple[int, int], rounds: int) -> Iterator[tuple]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # torch opens a file for each tensor
    count, size = shape
    state = {f"layer.{index}": torch.rand(size // 4, device=device) for index in range(count)}
    targets = [torch.empty(size // 4, pin_memory=device == "cuda") for _ in state]

    def bare_copy() -> None:
        for target, source in zip(targets, state.values(), strict=True):
            target.copy_(source, non_blocking=True)

    copy_ms = milliseconds({"": bare_copy}, device)[""]
    targets.clear()
    with tempfile.TemporaryDirectory() as folder:
        before, gpu_before = used_bytes(), torch.cuda.memory_allocated()
        save, close = saver(contender, Path(folder, "a.ckpt"), device)
        samples = []
        for _ in range(1 + rounds):
            os.sync()  # or one round's unsynced file would slow the next
            idle, start = idle_step_seconds(), now(device)
            ended = save({"state_dict": state})
            host, blocked = time.perf_counter() - start, now(device) - start
            steps, seconds = run_loop(ended)
            normal = steps * (idle + idle_step_seconds()) / 2
            lost = blocked + max(0, seconds - normal)
            slowdown = seconds / normal if steps else 1
            samples.append((1e3 * host, 1e3 * blocked, 1e3 * lost, slowdown, blocked + seconds))
        peak = peak_used_bytes(lambda: run_loop(save({"state_dict": state})))
        close()
    names = "host ms", "blocked ms", "lost ms", "loop slowdown", "written s"
    figures = dict(zip(names, map(statistics.median, zip(*samples[1:], strict=True)), strict=True))
    figures |= {"first blocked ms": samples[0][1], "bare copy ms": copy_ms}
    figures["extra MB"] = (peak - before) / 1e6
    if device == "cuda":
        figures["extra GPU MB"] = (torch.cuda.max_memory_allocated() - gpu_before) / 1e6
    yield contender, figures


class Ballast(LightningModule):
    """A Python-bound step, and a large state that the step does not touch."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        for index in range(shape[0]):
            self.register_buffer(f"ballast_{index}", torch.rand(shape[1] // 4))

    def training_step(self, _: int) -> torch.Tensor:
        python_bound_step(torch.zeros(8))
        return self.weight.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.weight], lr=0)


class Clock(Callback):
    def __init__(self, device: str) -> None:
        self.device, self.starts = device, []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(now(self.device))


def trainer_cost(device: str, contender: str, shape: tuple[int, int], gap: int) -> Iterator[tuple]:
    """Three saves of a new file and of last.ckpt. Each must end within half of `gap` steps."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        clock = Clock(device)
        Trainer(
            accelerator=device,
            devices=1,
            plugins=[PLUGINS[contender]()],
            callbacks=[clock, ModelCheckpoint(folder, every_n_train_steps=gap, save_last=True)],
            max_steps=4 * gap - 1,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Ballast(shape), range(4 * gap))
    steps = torch.tensor(clock.starts, dtype=torch.float64).diff()
    first, *later = (1e3 * steps[gap - 1 :: gap]).tolist()
    # The machine's speed drifts, so the normal step is taken from just before and after each save.
    calm = [steps[end - gap // 4 : end - 1].mean() for end in range(gap, 5 * gap, gap)]
    lost = statistics.median(
        (steps[n * gap - 1 : n * gap + gap // 2] - (calm[n - 1] + calm[n]) / 2).sum().item()
        for n in (1, 2, 3)
    )
    figures = {
        "first blocked ms": first,
        "blocked ms": statistics.mean(later),
        "lost ms": 1e3 * lost,
    }
    yield contender, figures


def checkpoint_costs(
    device: str,
    states: dict[str, tuple[int, int]],
    contenders: list[str],
    rounds: int,
    gap: int = 0,
) -> Iterator[tuple[str, dict]]:
    """Each contender runs in a new process. With `gap`, the plugins also run under a Trainer."""
    preload(["benchmarks.checkpoints"])
    for state, shape in states.items():
        runs = [("save_cost", state, name, rounds) for name in contenders]
        if gap:
            runs += [
                ("trainer_cost", f"Trainer, {state}", n, gap) for n in contenders if n in PLUGINS
            ]
        for function, label, contender, setting in runs:
            arguments = device, contender, shape, setting
            for name, figures in run_isolated(f"benchmarks.checkpoints.{function}", arguments, 600):
                if name == "error" and contender == "ours":
                    raise RuntimeError(figures)
                yield f"{label}, {contender}", figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--trainer-gap", type=int, default=0, help="steps between a Trainer's saves"
    )
    args = parser.parse_args()
    chosen = {name: STATES[name] for name in args.states}
    for name, figures in checkpoint_costs("cpu", chosen, args.contenders, 5, args.trainer_gap):
        print(json.dumps({name: rounded(figures)}), flush=True)
