"""Times several contenders side by side. The benchmarks use it too."""

import random
import statistics
import time
from collections.abc import Callable

import torch

ROUNDS = 5
SECONDS_PER_ROUND = 0.05


def now(device: str) -> float:
    """The time in seconds, once the device has finished its work."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(
    calls: dict[str, Callable[[], object]], device: str, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median wall time of each call, Python included.

    The calls take turns, because a GPU slows down as it reaches its power limit.
    """

    def seconds(call: Callable[[], object], repeats: int) -> float:
        start = now(device)
        for _ in range(repeats):
            call()
        return (now(device) - start) / repeats

    repeats = dict.fromkeys(calls, 1)
    for name, call in calls.items():
        seconds(call, 2)  # compiles
        if device == "cuda":
            repeats[name] += int(SECONDS_PER_ROUND / seconds(call, 3))
    shuffler = random.Random(0)  # a call's time also depends on what the last one left allocated
    orders = [shuffler.sample(list(calls), len(calls)) for _ in range(rounds)]
    timed = [{name: seconds(calls[name], repeats[name]) for name in order} for order in orders]
    return {name: 1e3 * statistics.median(times[name] for times in timed) for name in calls}
