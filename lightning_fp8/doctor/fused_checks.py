"""The kernels of fused modules: norms, activations and the rotary embedding."""

from collections.abc import Iterator
from functools import partial

import torch

from lightning_fp8.doctor import compare
from lightning_fp8.doctor.inputs import ALIGNED, E4M3, RAGGED, SCALINGS, Check, Inputs, named
from lightning_fp8.kernels import fused_twins, gpu, twins
from lightning_fp8.kernels.layout import BLOCK_SCALINGS, SLOT_AMAX, SLOT_SEEN, Source, Wanted

EPS = 1e-5


def _norms(inputs: Inputs) -> Iterator[tuple[str, Source]]:
    for shape, dtype, centred in (
        ((16, 256), torch.bfloat16, False),
        ((19, 144), torch.float32, True),
        *((shape, torch.bfloat16, False) for shape in inputs.large),
    ):
        x = inputs.matrix(*shape, dtype) + 1
        weight, bias = inputs.normal(shape[1], dtype=dtype), None
        if centred:
            bias = inputs.normal(shape[1], dtype=dtype)
        _, mean, rstd, _ = fused_twins.norm_statistics(x, None, weight, bias, EPS, centred, False)
        kind = "LayerNorm" if centred else "RMSNorm"
        yield f"{kind} of {named(x)}", Source(x, None, mean, rstd, weight, bias)


def _activations(inputs: Inputs) -> Iterator[tuple[str, Source]]:
    for shape, dtype, activation, gated in (
        (ALIGNED, torch.bfloat16, "silu", True),
        (RAGGED, torch.float32, "gelu", False),
        ((67, 48), torch.bfloat16, "gelu_tanh", True),
        *((shape, torch.bfloat16, "silu", True) for shape in inputs.large),
    ):
        x, up = inputs.normal(*shape, dtype=dtype), inputs.matrix(*shape, dtype) if gated else None
        yield f"{activation} of {named(x)}", Source(x, up, activation=activation)


def norm_statistics(inputs: Inputs) -> Iterator[str]:
    for name, (x, _, mean, _, weight, bias, _) in _norms(inputs):
        for addend in (None, inputs.normal(*x.shape, dtype=torch.bfloat16)):
            yield name if addend is None else f"{name}, with a residual"
            arguments = x, addend, weight, bias, EPS, mean is not None, True
            got, true = gpu.norm_statistics(*arguments), fused_twins.norm_statistics(*arguments)
            for pair in zip(got[:3], true[:3], strict=True):
                compare.close(*pair)
            compare.close(*(None if each is None else each.max() for each in (got[3], true[3])))


def norm_backward(inputs: Inputs) -> Iterator[str]:
    for name, source in _norms(inputs):
        carried, *grads = inputs.normal(4, *source.x.shape, dtype=source.x.dtype)
        for options in ((grads[:1], None, None, False), (grads, carried, torch.bfloat16, True)):
            yield f"{name}, from {len(options[0])} of its gradients"
            results = (route.norm_backward(source, *options) for route in (gpu, fused_twins))
            for pair in zip(*results, strict=True):
                compare.close(*pair)


def fused_cast(scaling: str, delayed: bool, inputs: Inputs) -> Iterator[str]:
    wanted = Wanted(E4M3, scaling, True, True)
    for name, source in (*_norms(inputs), *_activations(inputs)):
        amax = float(twins.produce(source).abs().max())
        for headroom in (2, 0.5) if delayed else (0,):
            yield f"{name}, remembering {headroom} times its amax" if delayed else name
            slot, true_slot = (inputs.slot(headroom * amax) if delayed else None for _ in range(2))
            got = gpu.cast(source, None, slot, delayed, wanted, False)
            true = twins.cast(source, None, true_slot, delayed, wanted, False)
            compare.layouts(got[1:], true[1:], scaling, fused=True)
            compare.close(slot, true_slot)


def activation_backward(scaling: str, delayed: bool, inputs: Inputs) -> Iterator[str]:
    wanted, result = Wanted(E4M3, scaling, True, True), Wanted(E4M3, scaling, False, True)
    for name, source in _activations(inputs):
        grad = inputs.normal(*source.x.shape, dtype=source.x.dtype)
        maxima = None if scaling in BLOCK_SCALINGS else twins.amax(source, scaling)
        options = wanted, True, result, maxima, False
        slots, true_slots = (
            (inputs.slot(0), inputs.slot(0)) if delayed else (None, None) for _ in range(2)
        )
        # With no history the guess misses. With one it serves, and no repair hides its bytes.
        for note in ("", ", with a history") if delayed else ("",):
            yield name + note
            got = gpu.cast_activation_gradients(source, grad, slots, *options)
            true = fused_twins.cast_activation_gradients(source, grad, true_slots, *options)
            for part in (slice(0, 4), slice(5, 9), slice(10, 12)):
                compare.layouts(got[part], true[part], scaling, fused=True)
            compare.close(got[4], true[4])
            compare.close(got[9], true[9])
            for slot, true_slot in zip(slots, true_slots, strict=True):
                compare.close(slot, true_slot)
                if slot is not None and true_slot is not None:
                    slot[SLOT_AMAX] = true_slot[SLOT_AMAX] = 2 * true_slot[SLOT_SEEN]


def rotary(inputs: Inputs) -> Iterator[str]:
    for heads, width, tables, dtype in ((8, 128, 1, torch.bfloat16), (3, 20, 2, torch.float32)):
        x = inputs.normal(2, 5, heads, width, dtype=dtype).transpose(1, 2)
        cos, sin = inputs.normal(2, tables, 5, width, dtype=dtype)
        for backward in (False, True):
            yield f"{named(x)}, {'backward' if backward else 'forward'}"
            results = (route.rotate(x, cos, sin, backward) for route in (gpu, fused_twins))
            torch.testing.assert_close(*results)


_MODES = {scaling: (scaling, False) for scaling in SCALINGS} | {"delayed": ("tensor", True)}
CHECKS: dict[str, Check] = {
    "norm statistics": norm_statistics,
    "norm backward": norm_backward,
    **{f"fused cast, {name}": partial(fused_cast, *mode) for name, mode in _MODES.items()},
    **{
        f"activation backward, {name}": partial(activation_backward, *mode)
        for name, mode in _MODES.items()
    },
    "rotary embedding": rotary,
}
