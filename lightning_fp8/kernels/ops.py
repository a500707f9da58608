"""The front door of the kernels behind an fp8 linear layer."""

import torch
from torch import Tensor

from lightning_fp8.kernels.layout import Layouts, Source, Wanted, empty_amax, empty_layouts
from lightning_fp8.kernels.routing import operator, route


@operator(
    "(Tensor x, str scaling, bool emulate) -> Tensor",
    lambda x, scaling, emulate: empty_amax(x, scaling),
)
def amax(x: Tensor, scaling: str, emulate: bool, /) -> Tensor:
    """The maxima that `cast` needs for "tensor" and "row" scaling."""
    return route(x, emulate).amax(Source(x), scaling)


@operator(
    "(Tensor x, Tensor? maxima, ScalarType dtype, str scaling, bool power_of_two, bool plain, "
    "bool transposed, Tensor? after, bool emulate) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda x, maxima, dtype, scaling, power_of_two, plain, transposed, *_: empty_layouts(
        x, dtype, scaling, plain, transposed
    ),
)
def cast(
    x: Tensor,
    maxima: Tensor | None,
    dtype: torch.dtype,
    scaling: str,
    power_of_two: bool,
    plain: bool,
    transposed: bool,
    after: Tensor | None,
    emulate: bool,
    /,
) -> Layouts:
    """Casts `x`, its transpose or both to fp8.

    `after` is never read. It keeps the compiler from running this cast before that tensor exists.
    """
    wanted = Wanted(dtype, scaling, plain, transposed)
    return route(x, emulate).cast(Source(x), maxima, None, False, wanted, power_of_two)[1:]


@operator(
    "(Tensor data, Tensor? after, bool emulate) -> Tensor",
    lambda data, *_: data.new_empty(data.shape[::-1]),
)
def transpose(data: Tensor, after: Tensor | None, emulate: bool, /) -> Tensor:
    """The contiguous transpose of a contiguous fp8 matrix. `after` is as in `cast`."""
    return route(data, emulate).transpose(data)


# The write to `slot` is not declared. No graph reads what it records, and the compiler refuses
# mutations in backward.
@operator(
    "(Tensor x, Tensor slot, bool record, ScalarType dtype, bool power_of_two, bool plain, "
    "bool transposed, bool emulate) -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda x, slot, record, dtype, power_of_two, plain, transposed, emulate: (
        x.new_empty(2, dtype=torch.float32),
        *empty_layouts(x, dtype, "tensor", plain, transposed),
    ),
)
def cast_delayed(
    x: Tensor,
    slot: Tensor,
    record: bool,
    dtype: torch.dtype,
    power_of_two: bool,
    plain: bool,
    transposed: bool,
    emulate: bool,
    /,
) -> tuple[Tensor, *Layouts]:
    """Casts in one read with the amax that `slot` remembers, or in two if that is far off.

    It also returns maxima with which `cast` gives the same bytes. With `record`, it notes the true
    amax in `slot`.
    """
    wanted = Wanted(dtype, "tensor", plain, transposed)
    return route(x, emulate).cast(Source(x), None, slot, record, wanted, power_of_two)


@operator(
    "(Tensor a, Tensor a_scale, str a_scaling, Tensor b, Tensor b_scale, str b_scaling, "
    "Tensor? bias, SymInt rows, ScalarType dtype, bool fast_accumulation, bool emulate) -> Tensor",
    lambda a, a_scale, a_scaling, b, b_scale, b_scaling, bias, rows, dtype, *_: a.new_empty(
        (rows, b.shape[0]), dtype=dtype
    ),
)
def matmul(
    a: Tensor,
    a_scale: Tensor,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor,
    b_scaling: str,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    fast_accumulation: bool,
    emulate: bool,
    /,
) -> Tensor:
    """The first `rows` rows of `a @ b.T + bias`."""
    out = route(a, emulate).matmul(
        a, a_scale, a_scaling, b, b_scale, b_scaling, bias, dtype, fast_accumulation
    )
    # Not a slice: autograd forbids in-place changes to a view that a custom function returns.
    return out if out.shape[0] == rows else out.resize_(rows, b.shape[0])


def advance_history(slots: Tensor, history: Tensor, margin: int, emulate: bool) -> None:
    """Files each slot's recorded amax in its history, unless it is zero or not finite."""
    route(slots, emulate).advance_history(slots, history, margin)
