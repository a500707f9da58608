"""On a GPU the host does not wait for the copy, and later work on the GPU does."""

import pytest
import torch

from lightning_fp8.checkpoint.files import Location

pytestmark = pytest.mark.routes("cuda")
LENGTH = 1 << 26


def occupy_gpu():
    torch.cuda._sleep(4_000_000_000)  # cycles: about two seconds


@pytest.fixture
def weight(io, tmp_path):
    weight = torch.zeros(LENGTH, device="cuda")
    io.save_checkpoint({"weight": weight}, tmp_path / "first.ckpt")  # pins the arena
    io.wait()
    return weight


def test_the_copy_is_ordered_between_earlier_and_later_work(io, weight, tmp_path):
    occupy_gpu()
    weight.fill_(1)
    torch.cuda.reset_peak_memory_stats()
    io.save_checkpoint({"weight": weight}, tmp_path / "a.ckpt")
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    weight.fill_(2)
    assert (io.load_checkpoint(tmp_path / "a.ckpt")["weight"] == 1).all()


def test_an_overlapped_copy_is_ordered_before_work_that_follows_hold(io, weight, tmp_path):
    occupy_gpu()
    weight.fill_(1)
    io.checkpointer.save({"weight": weight}, Location.of(tmp_path / "a.ckpt"), overlapped=[weight])
    io.checkpointer.hold()
    weight.fill_(2)
    assert not torch.cuda.current_stream().query()
    assert (io.load_checkpoint(tmp_path / "a.ckpt")["weight"] == 1).all()


def test_a_freed_tensor_is_not_reused_before_its_copy(io, weight, tmp_path):
    temporary = weight + 1
    occupy_gpu()
    location = Location.of(tmp_path / "a.ckpt")
    io.checkpointer.save({"weight": temporary}, location, overlapped=[temporary])
    del temporary
    torch.full_like(weight, 2)
    assert (io.load_checkpoint(tmp_path / "a.ckpt")["weight"] == 1).all()
