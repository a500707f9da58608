"""The amax and cast kernels give their twins' bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_fp8.kernels import devices, ops, tiles, twins
from lightning_fp8.kernels.layout import BLOCK_SCALINGS, SLOT_AMAX, SLOT_SEEN, ceil_div
from tests.support.helpers import assert_equal, decibels

E4M3, E5M2 = FORMATS = torch.float8_e4m3fn, torch.float8_e5m2
SCALINGS = ["tensor", "row", "1x128", "128x128"]
BOTH = True, True
on_kernels = pytest.mark.routes("interpreted", "cuda")


def quantize(x, scaling, dtype=E4M3, power_of_two=False, amax=None, wanted=BOTH, twin=False):
    """`amax` is the one to scale for, or under "delayed" the one that is remembered."""
    maxima = None if amax is None else torch.tensor([amax, 0.0, 0, 0], device=x.device)
    if scaling == "delayed":
        return ops.cast_delayed(x, maxima, True, dtype, power_of_two, *wanted, twin)[1:]
    if amax is None and scaling not in BLOCK_SCALINGS:
        maxima = ops.amax(x, scaling, twin)
    return ops.cast(x, maxima, dtype, scaling, power_of_two, *wanted, None, twin)


def assert_matches_twin(x, scaling, **options):
    got = quantize(x, scaling, **options)
    expected = quantize(x, scaling, **options, twin=True)
    for (data, scale), (true_data, true_scale) in (
        (got[:2], expected[:2]),
        (got[2:], expected[2:]),
    ):
        if true_data is None:
            assert data is None
            continue
        blocks = ceil_div(data.shape[1], 128)  # later columns are padding that nothing reads
        assert_equal(scale[:, :blocks], true_scale[:, :blocks])
        if devices.capability(x.device) == (8, 9):
            # Ada converts through fp16, and so rounds a few values twice.
            assert (data.view(torch.uint8) != true_data.view(torch.uint8)).float().mean() < 0.02
        else:
            assert_equal(data.float(), true_data.float())


def every_finite_bf16(device):
    values = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16)
    return values.nan_to_num(0, 0, 0).view(256, 256)


@st.composite
def matrices(draw):
    rows, cols = draw(st.integers(1, 300)), 16 * draw(st.integers(1, 20))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(2 * rows, 2 * cols + 1, generator=generator)
    values *= torch.rand(2 * rows, 1, generator=generator) ** draw(st.sampled_from([0, 8]))
    values *= draw(st.sampled_from([1.0, 1e-6, 1e3, 1e-35, 1e30, 0.0]))
    values = values.to(draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16])))
    view = draw(
        st.sampled_from(
            [
                lambda v: v[:rows, :cols].contiguous(),
                lambda v: v[:rows, :cols].T.contiguous().T,
                lambda v: v[:rows, 1 : cols + 1],
                lambda v: v[::2, 1::2],
                lambda v: v[:1, :1].expand(rows, cols),
            ]
        )
    )
    return values, view


@on_kernels
@pytest.mark.parametrize("scaling", [*SCALINGS, "delayed"])
@given(
    matrix=matrices(),
    dtype=st.sampled_from(FORMATS),
    power_of_two=st.booleans(),
    wanted=st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_any_shape_strides_and_values(device, scaling, matrix, dtype, power_of_two, wanted):
    values, view = matrix
    x = view(values.to(device))
    amax = 8 if scaling == "delayed" else None
    assert_matches_twin(
        x, scaling, dtype=dtype, power_of_two=power_of_two, wanted=wanted, amax=amax
    )


@on_kernels
@pytest.mark.parametrize("dtype", FORMATS)
def test_every_bf16_value_rounds_and_saturates(device, dtype):
    assert_matches_twin(
        every_finite_bf16(device), "tensor", dtype=dtype, amax=torch.finfo(dtype).max
    )


@pytest.mark.routes("interpreted")
def test_a_planted_rounding_fault_is_caught(monkeypatch):
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def round_ties_away(array, source, target, rounding):
        nudged = (array.view("u4") | 1).view("f4") if target.is_fp8() else array
        return convert(nudged, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", round_ties_away)
    with pytest.raises(AssertionError, match="not equal"):
        assert_matches_twin(torch.randn(64, 64).bfloat16(), "tensor", power_of_two=True)


@on_kernels
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_non_finite_values(device, scaling, power_of_two):
    for value in (torch.inf, -torch.inf, torch.nan):
        x = torch.randn(130, 144, device=device)
        x[129, 7] = value
        assert_matches_twin(x, scaling, power_of_two=power_of_two)


@on_kernels
def test_amax_programs_walk_many_tiles(device, monkeypatch):
    monkeypatch.setattr(tiles, "AMAX_PROGRAMS", 2)
    for row, col in ((0, 0), (100, 300), (199, 527)):
        x = torch.randn(200, 528, device=device)
        x[row, col] = -77
        assert ops.amax(x, "tensor", False).max() == 77


@pytest.mark.parametrize(
    ("remembered", "true", "used"),
    [
        (200, 100, 200),
        (1600, 100, 1600),
        (1601, 100, 100),
        (99, 100, 100),
        (0, 100, 100),
        (200, torch.inf, torch.inf),
        (200, torch.nan, torch.nan),
    ],
)
def test_a_remembered_amax_is_used_only_where_it_serves(
    device, monkeypatch, remembered, true, used
):
    monkeypatch.setattr(tiles, "REPAIR_PROGRAMS", 3)
    x, slot = torch.randn(200, 144, device=device), torch.zeros(4, device=device)
    x[150, 3], slot[SLOT_AMAX] = -true, remembered
    maxima, *layouts = ops.cast_delayed(x, slot, True, E4M3, False, *BOTH, False)
    expected = quantize(x, "tensor", amax=used)
    assert_equal([tensor.float() for tensor in layouts], [tensor.float() for tensor in expected])
    ops.cast_delayed(x / 2, slot, True, E4M3, False, *BOTH, False)
    assert_equal([maxima.max().item(), slot[SLOT_SEEN].item()], [float(used), float(true)])


@pytest.mark.parametrize("scaling", SCALINGS)
def test_both_layouts_hold_the_matrix_and_zero_padding(device, scaling):
    x = torch.randn(137, 272, device=device)
    data, scale, data_t, scale_t = quantize(x, scaling)
    transposed = twins.dequantize(data_t, scale_t, scaling)
    assert decibels(twins.dequantize(data, scale, scaling)[:137], x) > 31
    assert decibels(transposed[:, :137], x.T) > 31
    assert_equal(transposed[:, 137:], torch.zeros(272, 7))


def test_power_of_two_scales_never_overflow(device):
    x = torch.zeros(2, 16, device=device)
    x[0, 0], x[1, 0] = 448, 449
    assert quantize(x, "row", power_of_two=True)[1].flatten().tolist() == [1, 2]


@on_kernels
@pytest.mark.parametrize("scaling", SCALINGS)
def test_reads_past_32_bit_offsets(device, scaling):
    # Only the pages of these three rows are ever touched.
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 32), (2**30, 1))
    assert_matches_twin(x.copy_(torch.randn(3, 32)), scaling)


@pytest.mark.routes("cuda")
def test_writes_past_32_bit_offsets():
    x = torch.randn(1, 2**15, device="cuda", dtype=torch.bfloat16).expand(2**16 + 128, -1)
    data, _, data_t, _ = quantize(x, "tensor")
    row = quantize(x[:1], "tensor", twin=True)[0][0].float()
    assert_equal(data[-1].float(), row)
    assert_equal(data_t[:, -1].float(), row)


@pytest.mark.parametrize("shape", [(16, 16), (144, 400), (384, 128)])
def test_the_transpose_keeps_every_byte(device, shape):
    data = torch.randint(256, shape, dtype=torch.uint8, device=device)
    transposed = ops.transpose(data.view(E4M3), None, False)
    assert transposed.is_contiguous()
    assert_equal(transposed.view(torch.uint8), data.T)
