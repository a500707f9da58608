"""The file holds the state as it was at the call, and plain torch reads it."""

import pickle
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.helpers import assert_equal
from tests.support.writers import arena_bytes, count_staged_bytes, run_script, writers

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.int64, torch.uint8, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2),
]


@dataclass
class Custom:
    tensor: torch.Tensor
    notes: list


class Tagged(torch.Tensor):
    pass


def shared(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def saved(io, state, path, **options):
    io.save_checkpoint(state, path)
    io.wait()
    return torch.load(path, **options)


def test_later_changes_do_not_reach_the_file(slow_disk, io, device, tmp_path):
    tensors = [torch.ones(size, device=device) for size in (3, 1 << 20, 5)]
    state = {"plain": tensors[:2], "array": np.ones(4), "custom": Custom(tensors[2], ["a"])}
    io.save_checkpoint(state, tmp_path / "a.ckpt")
    assert not list(tmp_path.iterdir())
    for changed in (*tensors, state["array"]):
        changed *= 2
    state["custom"].notes.append("b")
    state["new"] = 1
    got = io.load_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    assert list(got) == ["plain", "array", "custom"]
    assert all((value == 1).all() for value in (*got["plain"], got["array"], got["custom"].tensor))
    assert got["custom"].notes == ["a"]


@pytest.mark.parametrize("mmap", [False, True])
def test_dtypes_ties_and_views_survive(io, device, tmp_path, mmap):
    base = torch.randn(6, 8, device=device)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device)
    model[2].weight = model[0].weight
    state = {
        "dtypes": [(torch.rand(7) * 9).to(dtype).to(device) for dtype in DTYPES],
        "views": [base, base.T, base[2:, ::3], base[0].expand(5, 8), base.view(torch.int16)],
        "small": [torch.empty(0, 3, device=device), torch.tensor(2.5, device=device), base[:0]],
        "model": model.state_dict(),
        "again": [base, "again", base],
    }
    got = saved(io, state, tmp_path / "a.ckpt", weights_only=True, mmap=mmap)
    for name in ("dtypes", "views", "small"):
        for ours, true in zip(got[name], state[name], strict=True):
            assert (ours.dtype, ours.stride(), ours.device) == (
                true.dtype,
                true.stride(),
                true.device,
            )
            assert ours.cpu().tolist() == true.cpu().tolist()
            assert ours.untyped_storage().data_ptr() % 64 == 0
    assert all(shared(got["views"][0], view) for view in got["views"])
    assert shared(got["model"]["0.weight"], got["model"]["2.weight"])
    assert got["again"][0] is got["again"][2] is got["views"][0]
    assert got["again"][1] == "again"
    assert got["model"]._metadata == state["model"]._metadata
    assert_equal(got["model"], state["model"])


def test_unusual_tensors_survive(io, tmp_path):
    base, noted = torch.randn(4, 4), torch.randn(2)
    noted.note = "kept"
    tensors = {
        "bytes": base.view(torch.uint8),
        "parameter": nn.Parameter(base),
        "subclass": base.as_subclass(Tagged),
        "leaf": torch.randn(3, requires_grad=True),
        "noted": noted,
        "sparse": base.to_sparse(),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "from numpy": torch.from_numpy(np.arange(5.0)),
    }
    rest = {"meta": torch.empty(3, device="meta"), "storage": torch.arange(3).untyped_storage()}
    got = saved(io, tensors | rest, tmp_path / "a.ckpt", weights_only=False)
    for name, true in tensors.items():
        assert (type(got[name]), got[name].requires_grad) == (type(true), true.requires_grad)
        assert_equal(got[name], true)
    assert got["noted"].note == "kept"
    assert got["meta"].is_meta
    assert got["storage"].tolist() == rest["storage"].tolist()


def test_any_run_of_states_gives_the_right_files(slow_disk, io, tmp_path):
    """States grow and shrink, keep some tensors, and change others behind autograd's back."""
    sizes = st.lists(st.sampled_from([0, 1, 1000, 1001, 3_000_000]), max_size=4)

    @given(st.lists(st.tuples(sizes, st.sampled_from(["keep", "clone", "poke"])), max_size=6))
    def check(steps):
        kept, expected = {}, []
        for index, (lengths, change) in enumerate(steps):
            for length in lengths:
                tensor = kept.setdefault(length, torch.full((length,), float(index)))
                kept[length] = tensor.clone() if change == "clone" else tensor
                if change == "poke":
                    tensor.data[-1:] += 1
            state = [kept[length] for length in lengths]
            io.save_checkpoint({"state": state}, tmp_path / f"{index}.ckpt")
            expected.append([tensor.clone() for tensor in state])
        for index, state in enumerate(expected):
            assert_equal(io.load_checkpoint(tmp_path / f"{index}.ckpt")["state"], state)

    check()


def test_an_equal_state_is_staged_once(slow_disk, io, device, tmp_path, monkeypatch):
    staged, weight = count_staged_bytes(monkeypatch), torch.randn(1 << 22, device=device)
    io.save_checkpoint({"weight": weight, "name": "a"}, tmp_path / "a.ckpt")
    io.save_checkpoint({"weight": weight.clone(), "name": "b"}, tmp_path / "b.ckpt")
    assert slow_disk.waits == 0
    assert staged[0] > weight.nbytes > 1000 > staged[1]
    got = io.load_checkpoint(tmp_path / "b.ckpt")
    assert got["name"] == "b"
    assert_equal(got["weight"], weight)


@pytest.mark.parametrize(("length", "most_pending"), [(10, 4), (1 << 24, 1)])
def test_the_caller_waits_when_saves_outrun_the_disk(slow_disk, io, tmp_path, length, most_pending):
    weight, before = torch.zeros(length), arena_bytes()
    for index in range(6):
        io.save_checkpoint({"weight": weight.fill_(index)}, tmp_path / f"{index}.ckpt")
        assert len(list(tmp_path.glob("*.ckpt"))) > index - most_pending
        assert weight.nbytes < arena_bytes() - before < 1.04 * weight.nbytes + 9e6
    for index in range(6):
        assert (io.load_checkpoint(tmp_path / f"{index}.ckpt")["weight"] == index).all()


def test_one_writer_serves_until_teardown_and_the_plugin_works_again(io, tmp_path):
    others, before = set(writers()), arena_bytes()
    for _ in range(2):
        seen = set()
        for value in range(3):
            assert saved(io, {"value": value}, tmp_path / "a.ckpt") == {"value": value}
            seen |= set(writers()) - others
        (writer,) = seen
        assert not any("torch" in mapped.path for mapped in writer.memory_maps())
        io.teardown()
        assert not writer.is_running()
        assert arena_bytes() <= before


def test_a_dropped_or_pickled_plugin_loses_nothing(slow_disk, io, tmp_path):
    io.save_checkpoint({"value": 1}, tmp_path / "a.ckpt")
    twin = pickle.loads(pickle.dumps(io))
    twin.save_checkpoint({"value": 2}, tmp_path / "b.ckpt")
    del twin
    assert torch.load(tmp_path / "b.ckpt") == {"value": 2}
    assert io.load_checkpoint(tmp_path / "a.ckpt") == {"value": 1}


def test_a_path_means_what_it_meant_at_the_call(slow_disk, io, tmp_path, monkeypatch):
    names = ["new/deep/a b;$(x)[0]*.ckpt", "ünï.ckpt", "n" * 250 + ".ckpt"]
    monkeypatch.chdir(tmp_path)
    for name in names:
        io.save_checkpoint({"name": name}, name)
    monkeypatch.chdir("/")
    for name in names:
        assert io.load_checkpoint(tmp_path / name) == {"name": name}
        assert zipfile.ZipFile(tmp_path / name).testzip() is None
    (tmp_path / "plain").touch()
    assert (tmp_path / names[1]).stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_the_file_loads_without_this_package(io, tmp_path):
    saved(io, {"weight": torch.ones(2)}, tmp_path / "a.ckpt")
    code = """
        import sys
        sys.modules["lightning_fp8"] = None
        import torch
        print(torch.load("a.ckpt")["weight"].tolist())
    """
    assert run_script(code, tmp_path).stdout == "[1.0, 1.0]\n"
