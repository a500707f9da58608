"""The asynchronous `save_state`."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, merge_fsdp_weights
from safetensors.torch import load_file

from lightning_fp8 import CheckpointError
from lightning_fp8.accelerate.fsdp import shard_on_cpu_too
from lightning_fp8.checkpoint import bundles, files
from lightning_fp8.comm.full_state import whole
from tests.support.helpers import assert_equal
from tests.support.loops import accelerator_on, scramble, set_up, train
from tests.support.ranks import on_ranks
from tests.support.training import LanguageModel, batches
from tests.support.writers import run_script, writers


class Counter(dict):
    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


def names(folder):
    return sorted(os.listdir(folder))


def start(rank=None, fsdp=None, **options):
    accelerator = accelerator_on(rank, fsdp, **{"async_checkpoint": True} | options)
    return accelerator, *set_up(accelerator)


def snapshot(model, optimizer):
    tensors = [*model.state_dict().values()]
    tensors += [value for p in model.parameters() for value in optimizer.state[p].values()]
    return [whole(tensor).clone() for tensor in tensors]


def stock_and_resumed(rank, folder, fsdp, as_safetensors=True, is_async=True):
    ranks, folder = 1 if rank is None else 2, Path(folder)
    data = list(batches(12 * ranks, rank or 0, ranks))

    def build(kind=None, **options):
        accelerator = accelerator_on(rank, fsdp, **{"kind": kind} if kind else options)
        if kind and fsdp is not None:
            shard_on_cpu_too(accelerator, type(plugin)(fsdp_version=2, **fsdp))
        module = scramble(LanguageModel()) if folder.joinpath("ours").exists() else LanguageModel()
        optimizer = module.configure_optimizers()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        accelerator.register_for_checkpointing(counter := Counter())
        return accelerator, *accelerator.prepare(module, optimizer, schedule), counter

    options = {"recipe": "delayed", "keep_sensitive": 0.2, "async_checkpoint": is_async}
    accelerator, model, optimizer, schedule, counter = build(**options)
    plugin = vars(accelerator.state).get("fsdp_plugin")
    train(accelerator, model, optimizer, data[:10])
    schedule.step()
    counter["seen"] = torch.tensor(10)
    torch.manual_seed(rank or 0)
    accelerator.save_state(folder / "ours", as_safetensors)
    saved, rate, noise = snapshot(model, optimizer), schedule.get_last_lr(), torch.rand(2)
    counter["seen"] += 1
    unbroken = train(accelerator, model, optimizer, data[10:])
    accelerator.wait_for_checkpoints()
    accelerator.wait_for_everyone()

    for kind in (None, Accelerator):
        accelerator, model, optimizer, schedule, counter = build(kind, **options)
        accelerator.load_state(folder / "ours")
        assert_equal([snapshot(model, optimizer), torch.rand(2)], [saved, noise])
        assert [optimizer.param_groups[0]["lr"]] == schedule.get_last_lr() == rate
        assert counter == {"seen": 10}
        if kind is None:
            assert train(accelerator, model, optimizer, data[10:]) == unbroken
    accelerator.save_state(folder / "stock", as_safetensors)
    accelerator.wait_for_everyone()
    assert names(folder / "ours") == sorted([*names(folder / "stock"), "lightning_fp8.pt"])

    accelerator, model, optimizer, *_ = build(**options)
    accelerator.load_state(folder / "stock")
    assert_equal(snapshot(model, optimizer), saved)


@pytest.mark.parametrize(
    ("as_safetensors", "is_async"), [(True, True), (False, True), (True, False)]
)
def test_stock_load_state_reads_it_and_ours_resumes_exactly(as_safetensors, is_async, tmp_path):
    stock_and_resumed(None, tmp_path, None, as_safetensors, is_async)


@pytest.mark.parametrize("layout", [None, "FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_so_it_is_on_two_ranks(layout, tmp_path):
    on_ranks(stock_and_resumed, tmp_path, layout and {"state_dict_type": layout})
    if layout == "SHARDED_STATE_DICT":
        for name in ("ours", "stock"):
            merge_fsdp_weights(tmp_path / name / "pytorch_model_fsdp_0", tmp_path / name)
        assert_equal(*(load_file(tmp_path / n / "model.safetensors") for n in ("ours", "stock")))


def test_a_folder_of_version_1_loads():
    accelerator = accelerator_on(recipe="delayed")
    model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False)))
    accelerator.load_state(Path(__file__).with_name("state_v1"))
    assert_equal(model[0].weight.detach(), torch.arange(256.0).view(16, 16))
    assert accelerator.report.history.state_dict()["history"][0, 1, 0] == 255


def automatic(folder, limit):
    return ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=limit)


def test_total_limit_removes_the_old_only_once_the_new_is_whole(tmp_path, slow_disk):
    accelerator, *_ = start(project_config=automatic(tmp_path, 1))
    accelerator.save_state()
    assert (names(tmp_path / "checkpoints"), slow_disk.waits) == ([], 0)
    assert accelerator.save_state() == tmp_path / "checkpoints/checkpoint_1"
    assert names(tmp_path / "checkpoints") == ["checkpoint_0"]
    accelerator.end_training()
    assert names(tmp_path / "checkpoints") == ["checkpoint_1"]
    assert names(tmp_path) == ["checkpoints"]


def test_a_failed_save_is_raised_and_removes_nothing(tmp_path, slow_disk):
    accelerator, model, optimizer = start(project_config=automatic(tmp_path, 1))
    accelerator.save_state()
    accelerator.save_state()
    (writer,) = [each for each in writers() if each.status() == "stopped"]
    writer.kill()
    accelerator._checkpointer.drain()
    with pytest.raises(CheckpointError, match="checkpoint_1: the writer process died"):
        train(accelerator, model, optimizer, batches(1))
    assert names(tmp_path / "checkpoints") == ["checkpoint_0"]
    accelerator.load_state()
    accelerator.end_training()


def test_saving_over_a_checkpoint_keeps_it_whole_and_keeps_other_files(tmp_path, slow_disk):
    accelerator, model, optimizer = start()
    accelerator.register_save_state_pre_hook(lambda *call: Path(call[2], "hook.txt").touch())
    accelerator.save_state(tmp_path / "last")
    (tmp_path / "last/notes.txt").write_text("mine")
    accelerator.wait_for_checkpoints()
    old = load_file(tmp_path / "last/model.safetensors")
    train(accelerator, model, optimizer, batches(1))
    accelerator.save_state(tmp_path / "last")
    assert_equal(load_file(tmp_path / "last/model.safetensors"), old)
    new = snapshot(model, optimizer)
    scramble(model)
    accelerator.load_state(tmp_path / "last")
    assert_equal(snapshot(model, optimizer), new)
    assert {"hook.txt", "notes.txt"} < set(names(tmp_path / "last"))
    assert not [name for name in names(tmp_path / "last") if name.startswith(".")]
    accelerator.end_training()


@pytest.mark.parametrize("renames", range(4))
def test_a_crash_in_the_move_shows_no_mix_and_the_next_load_ends_it(renames, tmp_path, monkeypatch):
    accelerator, model, optimizer = start(async_checkpoint=False)
    accelerator.save_state(tmp_path)
    train(accelerator, model, optimizer, batches(1))
    accelerator.save_state(tmp_path / bundles.COMMITTED)
    new, rename, done = snapshot(model, optimizer), Path.rename, []

    def crashing_rename(*paths):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(*paths))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", crashing_rename)
        with pytest.raises(KeyboardInterrupt):
            bundles.finish_move(tmp_path)
    assert "model.safetensors" not in names(tmp_path)
    scramble(model)
    accelerator.load_state(tmp_path)
    assert_equal(snapshot(model, optimizer), new)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin"])
def test_a_damaged_or_unfinished_folder_is_refused(name, tmp_path):
    accelerator, model, optimizer = start()
    train(accelerator, model, optimizer, batches(1))
    accelerator.save_state(tmp_path)
    accelerator.end_training()
    flip_a_bit(tmp_path / name)
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        accelerator.load_state(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(CheckpointError, match="load the checkpoint before it"):
        accelerator.load_state(tmp_path / "empty")


def sharded_faults(rank, folder):
    accelerator, model, optimizer = start(rank, {}, project_config=automatic(folder, 2))
    train(accelerator, model, optimizer, batches(1))
    for _ in range(3):
        last = accelerator.save_state()
    accelerator.wait_for_everyone()
    accelerator.wait_for_checkpoints()
    assert names(Path(folder, "checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    if rank == 1:
        flip_a_bit(next(last.glob("optimizer_0/__1_*")))
        with pytest.raises(CheckpointError, match="is damaged"):
            accelerator.load_state()


def test_sharded_saves_follow_total_limit_and_are_verified(tmp_path):
    on_ranks(sharded_faults, tmp_path)
    assert names(tmp_path) == ["checkpoints"]


def main_alone(rank, folder):
    accelerator, *_ = start(rank)
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)


def test_the_main_process_can_save_alone(tmp_path):
    on_ranks(main_alone, tmp_path)


def test_a_folder_removed_during_its_write_is_an_error(tmp_path, slow_disk):
    accelerator, *_ = start()
    accelerator.save_state(tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(CheckpointError, match="removed while it was being written"):
        accelerator.end_training()
    assert names(tmp_path) == []


@pytest.mark.parametrize("ending", [0, signal.SIGTERM, signal.SIGKILL])
def test_the_save_outlives_its_script(ending, tmp_path):
    code = f"""
        import os, torch
        from lightning_fp8.accelerate import Fp8Accelerator
        accelerator = Fp8Accelerator(cpu=True, async_checkpoint=True)
        model = accelerator.prepare(torch.nn.Linear(2048, 2048))
        model.weight.data.fill_(3)
        accelerator.save_state("saved")
        os.kill(os.getpid(), {ending:d})
    """
    # The writer holds the script's output open, so this returns when both have ended.
    assert run_script(code, tmp_path).returncode == -ending
    assert load_file(tmp_path / "saved/model.safetensors")["weight"].eq(3).all()


def test_sigterm_waits_for_the_write(tmp_path, slow_disk, monkeypatch):
    accelerator, *_ = start()
    accelerator.save_state(tmp_path)
    found, send = [], signal.raise_signal
    monkeypatch.setattr(signal, "raise_signal", lambda _: found.extend(names(tmp_path)))
    send(signal.SIGTERM)
    assert "model.safetensors" in found


def hooks_on_each_rank(rank, folder):
    def hook(models, weights, folder):
        Path(folder, "data").mkdir(exist_ok=True)
        Path(folder, f"data/rank{rank}").touch()
        accelerator.wait_for_everyone()

    accelerator, *_ = start(rank)
    accelerator.register_save_state_pre_hook(hook)
    accelerator.save_state(folder)
    accelerator.end_training()


def test_every_ranks_hook_keeps_its_files(tmp_path):
    on_ranks(hooks_on_each_rank, tmp_path)
    assert names(tmp_path / "data") == ["rank0", "rank1"]


def test_a_file_that_the_script_writes_after_the_call_stays(tmp_path, slow_disk):
    accelerator, *_ = start()
    accelerator.save_state(tmp_path)
    (tmp_path / "model.safetensors").write_text("the final model")
    accelerator.end_training()
    assert (tmp_path / "model.safetensors").read_text() == "the final model"
    assert "optimizer.bin" in names(tmp_path)


def test_a_later_save_removes_what_a_killed_one_left(tmp_path):
    left = tmp_path / "step_9" / files.temporary_name()
    left.mkdir(parents=True)
    os.utime(left, (0, 0))
    start()[0].save_state(tmp_path / "step_10")
    assert not left.exists()


def test_a_resumed_run_numbers_on_and_so_keeps_its_newest(tmp_path):
    for is_resumed in (False, True):
        accelerator, *_ = start(project_config=automatic(tmp_path, 2))
        if is_resumed:
            accelerator.load_state()
        for _ in range(3):
            accelerator.save_state()
        accelerator.end_training()
    assert names(tmp_path / "checkpoints") == ["checkpoint_4", "checkpoint_5"]


def test_fp8s_state_goes_with_the_models_that_accelerate_saves(tmp_path):
    accelerator, earlier_model, _ = start(recipe="delayed")
    accelerator.free_memory()
    train(accelerator, *set_up(accelerator), batches(2))
    saved = accelerator.report.history.state_dict()["history"]
    accelerator.save_state(tmp_path)
    accelerator, *_ = start(recipe="delayed")
    (tmp_path / "random_states_0.pkl").unlink()  # as on another node, with save_on_each_node
    accelerator.load_state(tmp_path)
    assert saved.any()
    assert_equal(accelerator.report.history.state_dict()["history"], saved)
    del earlier_model
