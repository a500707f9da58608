"""Every plugin, callback and strategy, from a LightningCLI file."""

import sys

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_fp8
from lightning_fp8.nn.recipe import resolve_recipe
from tests.support.sharding import Block, Stack, points

CONFIG = """
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  strategy: {strategy}
  plugins:
    - class_path: lightning_fp8.Fp8Precision
      init_args: {fp8}
    - class_path: lightning_fp8.{io}
  callbacks:
    - class_path: lightning_fp8.ActivationCheckpointing
      init_args: {recompute}
    - class_path: lightning_fp8.Fp8Monitor
      init_args: {{every_n_steps: 2, max_flushed: 0.9}}
"""
SHARDED = {
    "strategy": "{class_path: lightning_fp8.Fp8FSDPStrategy, init_args: "
    "{blocks: ['blocks.*'], fp16_gradients: true, save_distributed_checkpoint: true}}",
    "fp8": "{recipe: rowwise, skip: ['*.0']}\n      dict_kwargs: {power_of_two: true}",
    "io": "ShardedCheckpointIO",
    "recompute": "{memory_budget: 1GB, blocks: 'blocks.*'}",
}
REPLICATED = {
    "strategy": "{class_path: lightning_fp8.Fp16DDPStrategy, init_args: "
    "{scale: false, find_unused_parameters: true}}",
    "fp8": "{recipe: {input_scaling: row, weight_scaling: row, grad_scaling: row, "
    "power_of_two: true}, skip: '*.0'}",
    "io": "SharedMemoryCheckpointIO\n      init_args: {overlap: true}",
    "recompute": "{memory_budget: 0.5, blocks: [tests.support.sharding.Block]}",
}


class Model(Stack):
    def train_dataloader(self):
        return points()


@pytest.mark.parametrize("parts", [SHARDED, REPLICATED, SHARDED | {"strategy": "fp8_fsdp"}])
def test_it_trains_and_so_does_the_config_that_it_saves(parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "fit.yaml").write_text(CONFIG.format(**parts))
    for path in ("fit.yaml", "lightning_logs/version_0/config.yaml"):
        cli = LightningCLI(Model, args=["fit", f"--config={path}"])
        torch.distributed.destroy_process_group()
        report = cli.trainer.precision_plugin.report
        assert report.recipe == resolve_recipe("rowwise", power_of_two=True)
        assert len(report.converted) == 4
        (monitor,) = (c for c in cli.trainer.callbacks if type(c) is lightning_fp8.Fp8Monitor)
        assert list(monitor.latest) == report.converted
        assert all("forward" in vars(m) for m in cli.model.modules() if isinstance(m, Block))
