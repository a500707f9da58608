"""Runs a function on real processes that Lightning joins over loopback."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port


def on_ranks(function, *args, world_size=2):
    """What `function(rank, *args)` returns on each rank."""
    multiprocessing.set_forkserver_preload(
        ["lightning_fp8", "transformers.models.llama.modeling_llama"]
    )
    with tempfile.TemporaryDirectory() as folder:
        setup = find_free_network_port(), folder, function, args
        torch.multiprocessing.start_processes(_run, setup, world_size, start_method="forkserver")
        return [torch.load(Path(folder, str(r)), weights_only=False) for r in range(world_size)]


def _run(rank, port, folder, function, args):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    torch.save(function(rank, *args), Path(folder, str(rank)))
