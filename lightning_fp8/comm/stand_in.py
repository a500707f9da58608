"""What a layer shows as its weight while only the fp8 values are on this rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves

_PROPERTIES = (
    "shape dtype device ndim layout itemsize nbytes is_cpu is_cuda is_meta is_sparse is_nested "
    "is_quantized is_leaf requires_grad grad grad_dtype grad_fn _version"
)
_METHODS = (
    "size dim numel nelement element_size __len__ is_floating_point is_complex is_inference "
    "get_device requires_grad_ register_hook register_post_accumulate_grad_hook untyped_storage "
    "new_zeros new_ones new_empty new_full new_tensor __repr__"
)
# These do not depend on the values.
_HARMLESS = frozenset(
    [
        getattr(getattr(Tensor, name), way)
        for name in _PROPERTIES.split()
        for way in ("__get__", "__set__")
    ]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.numel, torch.is_floating_point]
)


class StandIn(nn.Parameter):
    """It has no values. Code that needs them makes it fetch them, and become a plain parameter."""

    fetch: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _HARMLESS:
            return _fetch_and_call(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


@torch.compiler.disable
def _fetch_and_call(func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if CompileContext.try_get() is not None:  # the compiler is looking at its inputs
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, StandIn):
            value.fetch()
    return func(*args, **kwargs)


def hollow(param: Any, like: Tensor, fetch: Callable[[], None]) -> None:
    """Turns `param` into a stand-in. Should anything get past it, that finds NaN."""
    param.data = torch.full((), torch.nan, dtype=like.dtype, device=param.device).expand(like.shape)
    param.__class__, param.fetch = StandIn, fetch


def restore(param: nn.Parameter) -> None:
    param.__class__ = nn.Parameter
    vars(param).pop("fetch", None)


def for_autograd(param: nn.Parameter) -> Tensor:
    """A plain tensor whose gradient goes to `param`."""
    with torch._C.DisableTorchFunctionSubclass():
        return param.view(param.shape)
