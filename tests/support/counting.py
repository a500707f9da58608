"""Exact counts of launches, bytes moved and bytes saved for backward."""

import contextlib
import re
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FREE = "empty|view"  # operators that are not counted


@dataclass
class Traffic:
    launches: int = 0
    bytes: int = 0
    products: int = 0


class CountTorchOps(TorchDispatchMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic, self.paused = traffic, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        free = op.is_view or op.namespace == "profiler" or re.search(FREE, op.name())
        if not (self.paused or free):
            tensors = {id(t): t for t in tree_leaves((args, result)) if torch.is_tensor(t)}
            self.traffic.launches += 1
            self.traffic.bytes += sum(t.nbytes for t in tensors.values())
        return result


@contextlib.contextmanager
def count_traffic(monkeypatch):
    """Counts each byte that interpreted kernels load or store, and torch's operators too."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    import lightning_fp8.kernels.gpu  # noqa: F401 (or the first count would include its import)

    traffic = Traffic()
    mode = CountTorchOps(traffic)

    def count_call(owner, name, field):
        stock = getattr(owner, name)

        def call(*args, **kwargs):
            setattr(traffic, field, getattr(traffic, field) + 1)
            mode.paused = True
            result = stock(*args, **kwargs)
            mode.paused = False
            return result

        monkeypatch.setattr(owner, name, call)

    def count_access(name, pointer_at, mask_at):
        stock = getattr(InterpreterBuilder, name)

        def access(builder, *args):
            pointers = args[pointer_at]
            touched = np.broadcast_to(args[mask_at].data, pointers.data.shape).sum()
            traffic.bytes += int(touched) * pointers.get_element_ty().primitive_bitwidth // 8
            return stock(builder, *args)

        monkeypatch.setattr(InterpreterBuilder, name, access)

    count_call(GridExecutor, "__call__", "launches")
    count_call(F, "scaled_mm", "products")
    count_access("create_masked_load", 0, 1)
    count_access("create_masked_store", 0, 2)
    count_access("create_atomic_rmw", 1, 3)
    with mode:
        yield traffic


def saved_for_backward(module, run):
    """The bytes that autograd keeps during `run()`, apart from the module's own parameters."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = run()
    assert output.requires_grad
    for param in module.parameters():
        storages.pop(param.untyped_storage().data_ptr(), None)
    return sum(storages.values())
