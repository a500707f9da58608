"""Every product agrees with the twin, and the cuBLAS stand-in is as strict as cuBLAS."""

import pytest
import torch
import torch.nn.functional as F

from lightning_fp8.kernels import devices, ops
from tests.kernels.test_cast import E4M3, E5M2, quantize
from tests.support.cublas import LINE, ROW, SQUARE, TENSOR
from tests.support.helpers import decibels

pytestmark = pytest.mark.routes("interpreted", "cuda")

PAIRS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("row", "tensor"),
    ("tensor", "row"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    ("128x128", "1x128"),
]


def operand(rows, depth, scaling, device, dtype=E4M3):
    """Magnitudes that vary along both axes, so that a misplaced scale shows."""
    x = (
        torch.randn(rows, depth)
        * torch.logspace(-1, 0, depth)
        * torch.logspace(0, 1, rows)[:, None]
    )
    return *quantize(x.to(device), scaling, dtype, twin=True)[:2], scaling


@pytest.fixture(params=["this GPU", "not Hopper"])
def _any_gpu(request, monkeypatch):
    if request.param == "not Hopper":
        monkeypatch.setattr(devices, "cublas_has_fine_scaling", lambda device: False)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.parametrize(("a_scaling", "b_scaling"), PAIRS)
@pytest.mark.parametrize(
    ("rows", "cols", "depth", "a_format", "dtype", "biased"),
    [
        (1, 16, 16, E4M3, torch.bfloat16, True),
        (150, 272, 576, E4M3, torch.float32, True),
        (17, 144, 144, E4M3, torch.float16, True),
        (144, 48, 256, E5M2, torch.bfloat16, False),
    ],
)
def test_matches_twin(device, a_scaling, b_scaling, rows, cols, depth, a_format, dtype, biased):
    a, b = (
        operand(rows, depth, a_scaling, device, a_format),
        operand(cols, depth, b_scaling, device),
    )
    bias = 10 * torch.randn(cols, device=device, dtype=dtype) if biased else None
    got = ops.matmul(*a, *b, bias, rows, dtype, False, False)
    assert got.dtype == dtype
    assert got.is_contiguous()
    assert decibels(got, ops.matmul(*a, *b, bias, rows, torch.float32, False, True)) > 48


def call_cublas(device, shape=(32, 48, 256), kinds=(TENSOR, TENSOR), formats=(E4M3, E4M3), **wrong):
    rows, cols, depth = shape

    def ones(*size):
        return torch.ones(size, device=device)

    def scale(kind, count):
        if kind in (LINE, SQUARE):
            return ones(2, count).T if kind == LINE else ones(1, 4).T
        return ones(count, 1) if kind == ROW else ones(1, 1)

    a, b = ones(rows, depth).to(formats[0]), ones(cols, depth).to(formats[1]).T
    a_scale, b_scale = scale(kinds[0], rows), scale(kinds[1], cols)
    operands = [a, b, a_scale, kinds[0], b_scale.T if kinds[1] == ROW else b_scale, kinds[1]]
    if "change" in wrong:
        position, change = wrong.pop("change")
        operands[position] = change(operands[position])
    if "bias" in wrong:
        wrong["bias"] = ones(cols).to(wrong["bias"])
    return F.scaled_mm(*operands, **wrong)


WRONG_CALLS = {
    "column-major A": {"change": (0, lambda a: a.T.contiguous().T)},
    "row-major B": {"change": (1, torch.Tensor.contiguous)},
    "ragged K": {"shape": (32, 48, 24)},
    "ragged N": {"shape": (32, 40, 256)},
    "e5m2 twice": {"formats": (E5M2, E5M2)},
    "bias with fp32 output": {"bias": torch.bfloat16, "output_dtype": torch.float32},
    "flat row scales": {"kinds": (ROW, ROW), "change": (2, torch.flatten)},
    "row against tensor": {"kinds": (ROW, TENSOR)},
    "row-major 1x128 scales": {"kinds": (LINE, LINE), "change": (2, torch.Tensor.contiguous)},
    "128x128 twice": {"kinds": (SQUARE, SQUARE)},
    "blocks with fast accumulation": {"kinds": (LINE, SQUARE), "use_fast_accum": True},
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_cublas_and_its_stand_in_refuse(device, name):
    with pytest.raises((RuntimeError, ValueError)):
        call_cublas(device, **WRONG_CALLS[name])


@pytest.mark.parametrize("kinds", [(TENSOR, TENSOR), (ROW, ROW), (LINE, LINE), (LINE, SQUARE)])
def test_cublas_and_its_stand_in_accept(device, kinds):
    if LINE in kinds and not devices.cublas_has_fine_scaling(torch.device(device)):
        pytest.skip("cuBLAS has block scales on Hopper only")
    assert (call_cublas(device, kinds=kinds) == 256).all()
