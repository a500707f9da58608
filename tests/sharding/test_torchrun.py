"""Two nodes of two ranks, each started by its own torchrun, with every feature on."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_fp8 import ActivationCheckpointing, SharedMemoryCheckpointIO, consolidate
from tests.support.helpers import decibels
from tests.support.sharding import Stack, points, sharded_trainer


class Descending(Stack):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def run_on_a_rank(folder):
    data = DataLoader(points(8).dataset[int(os.environ["RANK"]) :: 4], batch_size=None)
    fsdp = {"shard_size": 2, "fp16_gradients": True, "save_distributed_checkpoint": True}
    for name, options in {"hybrid": {"fsdp": fsdp}, "ddp": {"strategy": "ddp_fp16"}}.items():
        for epochs in (1, 2):
            saver = ModelCheckpoint(folder / name, save_last=True)
            trainer = sharded_trainer(
                num_nodes=2, io=SharedMemoryCheckpointIO(), max_epochs=epochs,
                callbacks=[ActivationCheckpointing(), saver], enable_checkpointing=True, **options,
            )  # fmt: skip
            trainer.fit(Descending(seed=trainer.global_rank), data, ckpt_path="last")


def test_both_strategies_match_one_device(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={node}", "-m", __name__, tmp_path],
            cwd=Path(__file__).parents[2],
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    alone, start = Descending(), Descending().state_dict()
    sharded_trainer(1, strategy="auto", max_epochs=2, accumulate_grad_batches=4).fit(
        alone, points(8)
    )

    def change(state):
        return torch.cat([(state[name] - start[name]).flatten() for name in start])

    for path in (consolidate(tmp_path / "hybrid/last.ckpt"), tmp_path / "ddp/last.ckpt"):
        assert decibels(change(torch.load(path)["state_dict"]), change(alone.state_dict())) > 25
    sizes = [file.stat().st_size for file in (tmp_path / "hybrid/last.ckpt").glob("*.distcp")]
    assert len(sizes) == 4
    assert max(sizes) < 1.5 * min(sizes)  # the replicas share the work


if __name__ == "__main__":
    run_on_a_rank(Path(sys.argv[1]))
