import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_fp8 import convert
from lightning_fp8.kernels import devices


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(devices, "capability", lambda device: capability)
        monkeypatch.setattr(devices, "runs_kernels", devices.runs_kernels.__wrapped__)

    return pretend


@pytest.mark.parametrize(
    ("capability", "cause"), [((8, 0), r"compute capability 8\.0"), (None, "not an NVIDIA GPU")]
)
def test_a_gpu_without_fp8_is_an_error_until_emulated(pretend_gpu, capability, cause):
    pretend_gpu(capability)
    layer = nn.Linear(16, 16)
    with pytest.raises(RuntimeError, match=f"{cause}.*emulate=True"):
        convert(layer, device="cuda")
    assert type(layer) is nn.Linear
    assert convert(layer, device="cuda", emulate=True).converted == [""]


def test_the_size_rule_applies_on_fp8_gpus_only(pretend_gpu):
    model = nn.Sequential(nn.Linear(64, 8192), nn.Linear(4096, 4096, device="meta"))
    assert convert(model).converted == ["0", "1"]
    pretend_gpu((9, 0))
    report = convert(model, device="cuda")
    assert report.converted == ["1"]
    assert report.skipped["0"].startswith("too small to gain")
    assert "emulated" not in str(report)
    assert convert(model, device="cuda", min_width=0).converted == ["0", "1"]
    assert convert(model, device="cuda", emulate=True).converted == ["0", "1"]


@pytest.mark.parametrize(
    ("capability", "cuda", "expected"),
    [((9, 0), "13.0", True), ((9, 0), "12.8", False), ((10, 0), "13.0", False)],
)
def test_where_cublas_has_fine_scaling(monkeypatch, pretend_gpu, capability, cuda, expected):
    pretend_gpu(capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert devices.cublas_has_fine_scaling.__wrapped__(torch.device("cuda")) is expected


def test_emulation_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, lightning_fp8
layer = torch.nn.Linear(16, 16)
assert lightning_fp8.convert(layer).converted
layer(torch.ones(3, 16)).sum().backward()
assert layer.weight.grad.allclose(torch.tensor(3.0))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
