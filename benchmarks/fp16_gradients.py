"""The time to average one bucket of gradients with no hook, torch's fp16 hook and ours."""

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import device_milliseconds, milliseconds, rounded
from lightning_fp8 import cast_fp16, register_fp16_hook

# The number of parameters, and the elements in each.
BUCKETS = {
    "1 MB": (16, 16_384),
    "25 MB": (16, 409_600),
    "25 MB, 400 parameters": (400, 16_384),
    "200 MB": (4, 12_500_000),
}
HOOKS: dict[str, Callable[[DistributedDataParallel], None]] = {
    "no hook": lambda model: None,
    "torch": lambda model: model.register_comm_hook(None, fp16_compress_hook),
    "scale=False": partial(register_fp16_hook, scale=False),
    "scale=True": register_fp16_hook,
}


class Gradients(nn.Module):
    """Its step does next to nothing but fill its gradients."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for _ in range(count))

    def forward(self) -> list[torch.Tensor]:
        return [weight.view(-1) for weight in self.weights]


def step_times(device: str, count: int, size: int, rounds: int) -> dict[str, float]:
    gradients, steps = [torch.randn(size, device=device)] * count, {}

    def step(model: DistributedDataParallel) -> None:
        model.zero_grad()
        torch.autograd.backward(model(), gradients)

    for name, register in HOOKS.items():
        model = DistributedDataParallel(Gradients(count, size).to(device), bucket_cap_mb=1000)
        register(model)
        steps[name] = partial(step, model)
    return milliseconds(steps, device, rounds)


def one_process_times(device: str, buckets: dict[str, tuple[int, int]]) -> Iterator[tuple]:
    """On a GPU this is what the hook adds to a step over NCCL, with nothing on the wire."""
    join(0, 1, find_free_network_port(), "nccl" if device == "cuda" else "gloo")
    for name, (count, size) in buckets.items():
        x = torch.randn(count * size, device=device)
        casts = {"cast_fp16": lambda x=x: cast_fp16(x), "plain cast": x.half}
        times = {label: device_milliseconds(call, device) for label, call in casts.items()}
        yield name, step_times(device, count, size, 5) | times


def join(rank: int, world_size: int, port: int, backend: str) -> None:
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group(backend, init_method=address, rank=rank, world_size=world_size)


def _print_times(rank: int, port: int) -> None:
    torch.set_num_threads(1)
    join(rank, 2, port, "gloo")
    for name, shape in BUCKETS.items():
        times = step_times("cpu", *shape, rounds=31)
        if rank == 0:
            print(json.dumps({name: rounded(times)}), flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(_print_times, (find_free_network_port(),), 2)
