"""Repairs for Triton's interpreter, whose own conversions to bf16 and fp8 are wrong."""

import numpy as np
import torch
from triton.runtime import interpreter

TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def convert_like_hardware(array, source, target, _rounding):
    """Nearest even, and for fp8 saturating. Takes and returns raw bits."""
    raw = bytearray(np.asarray(array).tobytes())
    values = torch.frombuffer(raw, dtype=TORCH_DTYPES[source.name]).float()
    if target.is_fp8():
        limits = torch.finfo(TORCH_DTYPES[target.name])
        values = values.clamp(limits.min, limits.max)
    converted = values.to(TORCH_DTYPES[target.name])
    bits = converted.view(torch.uint8).numpy().view(f"u{converted.itemsize}")
    return bits.reshape(np.shape(array))


def repair():
    patch_tensor = interpreter._patch_lang_tensor
    splat = interpreter.InterpreterBuilder.create_splat

    def patch_tensor_with_index(tensor, scope):
        # With a recent NumPy, Triton 3.6 cannot use a run-time value as a loop bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: value.handle.data.item())

    def splat_keeping_masks(builder, shape, value):
        # Triton 3.9 spreads the result of a scalar comparison as integers, and refuses that mask.
        spread = splat(builder, shape, value)
        spread.data = spread.data.astype(value.data.dtype)
        return spread

    assert callable(interpreter._convert_float)
    interpreter.InterpreterBuilder.create_splat = splat_keeping_masks
    interpreter._convert_float = convert_like_hardware
    interpreter._patch_lang_tensor = patch_tensor_with_index
    np.seterr(all="ignore")
