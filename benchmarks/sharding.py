"""A sharded Trainer on two gloo ranks: steps, traffic and saves, beside torchao and Lightning."""

import json
import logging
import os
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import rounded
from benchmarks.trainer_step import Blocks
from lightning_fp8 import Fp8FSDPStrategy, Fp8Precision, SharedMemoryCheckpointIO

MODELS = {
    "3M parameters": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4},
    "51M parameters": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4},
}
STEPS = {
    "ours": {},
    "ours, fp16 gradients": {"fp16_gradients": True},
    "ours, fp8_all_gather=False": {"fp8_all_gather": False},
    "torchao, fp8 all-gather": None,
}
SAVES = {
    "ours, sharded, background": {"save_distributed_checkpoint": True},
    "ours, sharded": {"save_distributed_checkpoint": True},
    "ours, one file, background": {},
    "Lightning, sharded": None,
    "torch async_save": None,
}


class TorchaoBlocks(Blocks):
    """As torchao's and Lightning's manuals have it."""

    def configure_model(self) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = replace(Float8LinearConfig(), emulate=True, enable_fsdp_float8_all_gather=True)
        convert_to_float8_training(self.model, config=config)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

    def on_train_batch_end(self, *_: object) -> None:
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        precompute_float8_dynamic_scale_for_fsdp(self.model)


class ShardedBlocks(Blocks):
    def configure_model(self) -> None:
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Steps(Callback, TorchDispatchMode):
    """Counts the bytes that a rank puts into the second step's collectives, and times the rest."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.starts, self.sent = [], {"gather": 0, "reduce_scatter": 0}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for name in self.sent:
            if op.namespace == "c10d" and name in op.__name__:
                self.sent[name] += args[1].nbytes
        return op(*args, **kwargs or {})

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step == 1:
            self.__enter__()
        elif trainer.global_step == 2:
            self.__exit__(None, None, None)
        self.starts.append(time.perf_counter())

    def figures(self) -> dict[str, float]:
        step = statistics.median(end - start for start, end in pairwise(self.starts[2:]))
        return {"ms": 1e3 * step} | {f"{name} MB": sent / 1e6 for name, sent in self.sent.items()}


class Saves(Callback):
    """Times how long each save blocks, once the one before it is on disk."""

    def __init__(self, name: str, folder: str) -> None:
        self.name, self.folder, self.blocked = name, folder, []

    def on_train_batch_end(self, trainer: Trainer, module: Blocks, *_: object) -> None:
        path, future = f"{self.folder}/{self.name}.ckpt", None
        dist.barrier()
        start = time.perf_counter()
        if self.name == "torch async_save":
            state = {"model": module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
            future = dcp.async_save(state, checkpoint_id=path)
        else:
            trainer.save_checkpoint(path)
        self.blocked.append(time.perf_counter() - start)
        if future is not None:
            future.result()
        elif "background" in self.name:
            trainer.strategy.checkpoint_io.wait()

    def figures(self) -> dict[str, float]:
        return {"blocked ms": 1e3 * statistics.median(self.blocked[1:])}


def _print_figures(rank: int, port: int, folder: str) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for model, sizes in MODELS.items():
        for name, options in (STEPS | SAVES).items():
            meter = Steps() if name in STEPS else Saves(name, folder)
            module_class, strategy = Blocks, Fp8FSDPStrategy(**options or {})
            if options is None:
                module_class = TorchaoBlocks if name in STEPS else ShardedBlocks
                strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            plugins = [] if options is None else [Fp8Precision(fuse=False)]
            Trainer(
                strategy=strategy,
                plugins=plugins + ([SharedMemoryCheckpointIO()] if "background" in name else []),
                accelerator="cpu",
                devices=2,
                max_epochs=1,
                callbacks=[meter],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(
                module_class({**sizes, "num_attention_heads": 8, "vocab_size": 256}),
                iter(torch.randint(256, (10 if name in STEPS else 6, 1, 64))),
            )
            if rank == 0:
                print(json.dumps({f"{model}, {name}": rounded(meter.figures())}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(_print_figures, (find_free_network_port(), temporary), 2)
