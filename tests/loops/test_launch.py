"""`lightning-fp8 launch` on scripts that know nothing of this package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands import launch as stock
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_fp8 import Fp8Precision
from lightning_fp8.accelerate import flags
from lightning_fp8.cli import main
from tests.support.ranks import on_ranks
from tests.support.training import LanguageModel, batches, quiet_trainer

ROOT = Path(__file__).parents[2]
PLAIN_SCRIPT = """
import json, sys
from accelerate import Accelerator
from tests.support.training import LanguageModel, batches
import beside

accelerator, module = Accelerator(), LanguageModel()
model, optimizer = accelerator.prepare(module, module.configure_optimizers())
losses = []
for tokens in batches(8, accelerator.process_index, accelerator.num_processes):
    accelerator.backward(loss := model(tokens))
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
accelerator.save_state("state")
accelerator.print("RESULT", json.dumps([losses, sys.argv, __name__]))
"""
TRAINER_SCRIPT = """
import json, torch
from transformers import Trainer, TrainingArguments
from tests.support.helpers import small_llama

def run(resume):
    torch.manual_seed(0)
    rows = [(start + torch.arange(12)) % 96 for start in range(48)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(
        "out", max_steps=6, save_steps=3, logging_steps=1, learning_rate=3e-3, report_to=[],
        per_device_train_batch_size=2, gradient_accumulation_steps=2, disable_tqdm=True,
    )
    trainer = Trainer(small_llama(), arguments, train_dataset=data, eval_dataset=data[:8])
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer, [*losses, trainer.evaluate()["eval_loss"]]

_, unbroken = run(None)
trainer, resumed = run("out/checkpoint-3")
trainer.save_model("final")
layer = type(trainer.model.model.layers[0].mlp.up_proj).__name__
trainer.accelerator.print("RESULT", json.dumps([unbroken, resumed, layer]))
"""
FSDP = "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\n"
TENSOR_PARALLEL = "parallelism_config: {parallelism_config_tp_size: 2}"
WHOLE_FSDP = FSDP.replace("}", ", fsdp_state_dict_type: FULL_STATE_DICT}")


def launch(folder, script, config, *words):
    (folder / "my script.py").write_text(script)
    (folder / "beside.py").touch()
    (folder / "fp8.yaml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [Path(sys.executable).with_name("lightning-fp8"), "launch", "--config_file=fp8.yaml"]
    command += [f"--main_process_port={find_free_network_port()}", *words]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.partition("RESULT")[2].splitlines()[0]), run.stdout + run.stderr


def trainer_losses(rank, strategy):
    model = LanguageModel()
    plugin = Fp8Precision("rowwise", ["*.k_proj", "*.v_proj"])
    quiet_trainer(devices=2, strategy=strategy, plugins=[plugin]).fit(model, batches(8, rank, 2))
    return model.losses


def test_the_config_of_the_manual_trains_as_a_trainer_does(tmp_path):
    config = """
mixed_precision: bf16
lightning_fp8:
  recipe: blockwise
  activation_checkpointing: {granularity: selective}
  fp16_gradients: true
"""
    words = ["--num_processes=2", "--recipe", "rowwise", "--skip=*.k_proj,*.v_proj"]
    own = ["my script.py", "--fuse", "--recipe", "$HOME; a b"]
    result, _ = launch(tmp_path, PLAIN_SCRIPT, config, *words, "--async-checkpoint", *own)
    argv = [str(tmp_path / own[0]), *own[1:]]  # whole, since runpy also makes `__file__` of it
    assert result == [on_ranks(trainer_losses, "ddp_fp16")[0], argv, "__main__"]
    assert (tmp_path / "state/model.safetensors").exists()


def test_a_module_under_fsdp(tmp_path):
    config = f"{FSDP}num_processes: 2\nlightning_fp8:\n  recipe: rowwise\n  skip: '*.[kv]_proj'"
    (losses, *_), output = launch(tmp_path, PLAIN_SCRIPT, config, "-m", "my script")
    assert losses == on_ranks(trainer_losses, "fp8_fsdp")[0]
    assert output.count("fp8 (rowwise") == 1


@pytest.mark.parametrize("config", ["distributed_type: MULTI_CPU\n", WHOLE_FSDP])
def test_a_transformers_trainer_trains_saves_and_resumes(config, tmp_path):
    config += "num_processes: 2\nlightning_fp8: {activation_checkpointing: true}"
    words = "--fp16_gradients", "--async_checkpoint", "true", "my script.py"
    (unbroken, resumed, layer), output = launch(tmp_path, TRAINER_SCRIPT, config, *words)
    assert resumed == unbroken
    assert unbroken[-1] < unbroken[0] - 0.3
    assert layer == "Fp8Linear"
    assert ("fp8 all-gather: 14 of 14" in output) == ("FSDP" in config)
    assert "transformers.Trainer does not call" in output
    assert (tmp_path / "final/model.safetensors").exists()


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("lightning_fp8: {recipie: rowwise}", [], "Did you mean 'recipe'"),
        ("lightning_fp8: {recipe: blokwise}", [], "Did you mean 'blockwise'"),
        ("lightning-fp8: {}", [], "Did you mean 'lightning_fp8'"),
        ("lightning_fp8:\nrecipe: rowwise", [], "Indent it"),
        ("lightning_fp8: rowwise", [], "takes keys with their values"),
        ("fsdp_config: {lightning_fp8: {}}", [], "Use the top-level lightning_fp8"),
        ("fsdp_config: {fp8_all_gather: false}", [], "would do nothing inside fsdp_config"),
        (f"{FSDP}num_processes: 2", ["--fsdp_auto_wrap_policy=SIZE_BASED_WRAP"], "block by block"),
        (f"{FSDP}num_processes: 2\n{TENSOR_PARALLEL}", [], "tensor, context or sequence"),
        ("debug: false", ["--skip=a", "--skip", "b"], "Put commas between"),
        ("lightning_fp8: {fuse: true, fuse: false}", [], "'fuse' is there twice"),
        ("lightning_fp8:\n  skip: *.mlp", [], "in quotes"),
        ("lightning_fp8: {margin: 1}", [], "does nothing without"),
        ("lightning_fp8: {fp16_gradients: true}", [], "nothing in one process"),
        ("lightning_fp8: {fp8_all_gather: true}", ["--num_processes=2"], "without FSDP2"),
        ("mixed_precision: fp8", [], "clash"),
        ("fp8_config: {backend: TE}", [], "fp8_config is for torchao"),
        ("debug: false", ["--fp8_backend=te"], "--fp8_backend is for torchao"),
        ("distributed_type: FSDP\nnum_processes: 2", [], "fsdp_version: 2"),
        ("distributed_type: DEEPSPEED\nnum_processes: 2", [], "DeepSpeed"),
        ("debug: false", ["--recipy", "rowwise"], "Did you mean '--recipe'"),
        ("debug: false", ["--no_python"], "use Fp8Accelerator"),
        ("debug: false", ["--config_file=missing.yaml"], "missing.yaml"),
        ("debug: false", ["missing.py"], "no script 'missing.py'"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(
    config, words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("fp8.yaml").write_text(config)
    Path("train.py").write_text("open('started', 'w')")
    with pytest.raises(SystemExit, match="2"):
        main(["launch", "--config_file=fp8.yaml", *words, "train.py"])
    assert message in capsys.readouterr().err
    assert not Path("started").exists()


@pytest.mark.parametrize(
    ("words", "section"),
    [
        ("--compile --fuse false", {"compile": True, "fuse": False}),
        ("--activation_checkpointing", {"activation_checkpointing": True}),
        ("--activation-checkpointing selective", {"activation_checkpointing": "selective"}),
        (
            "--keep_sensitive 1e-1 --grad_format=e5m2",
            {"keep_sensitive": 0.1, "grad_format": "e5m2"},
        ),
    ],
)
def test_flags_take_the_values_that_keys_do(words, section):
    args, found = flags.parse(flags.build_parser(), [*words.split(), "train.py", "--compile"])
    assert (found, args.training_script, args.training_script_args) == (
        section, "train.py", ["--compile"],
    )  # fmt: skip


def test_help_lists_our_flags_and_accelerates(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lightning-fp8", "launch", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert {"--async_checkpoint", "--num_processes"} < set(capsys.readouterr().out.split())


def test_a_failed_last_save_fails_the_script(tmp_path):
    (tmp_path / "train.py").write_text(
        "import resource, torch, accelerate\n"
        "accelerator = accelerate.Accelerator(cpu=True, async_checkpoint=True)\n"
        "accelerator.prepare(torch.nn.Linear(512, 512))\n"
        "accelerator.save_state('first')\n"
        "accelerator.wait_for_checkpoints()\n"
        "(writer,) = __import__('psutil').Process().children()\n"
        "writer.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "accelerator.save_state('second')\n"
    )
    command = [sys.executable, "-m", "lightning_fp8.accelerate.worker", "script", "train.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert "Could not write checkpoint" in run.stderr


def test_stock_launch_refuses_the_section(tmp_path):
    (tmp_path / "fp8.yaml").write_text("distributed_type: 'NO'\nlightning_fp8: {}")
    with pytest.raises(ValueError, match="unknown keys"):
        stock.load_config_from_file(str(tmp_path / "fp8.yaml"))


def test_the_command_runs_the_doctor(capsys):
    assert main(["doctor", "--device=cpu"]) == 0
    assert "tensorwise" in capsys.readouterr().out
