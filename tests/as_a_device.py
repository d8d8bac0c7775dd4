"""Watch a run on the CPU for what would be slow or impossible on a GPU."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from winordx.engines import routes, sweep

# Python needs a value, or the shape of the result depends on one.
WAITING_OPERATIONS = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "equal", "allclose")
WAITING_METHODS = ("numpy", "tolist", "__array__")


class Operations(TorchDispatchMode):
    """Counts waits, fails on float64, and runs out of memory for an array above `largest` numbers."""

    def __init__(self, waits, largest):
        super().__init__()
        self.waits = waits
        self.largest = largest
        self.times_out_of_memory = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        is_masked = name.startswith("index.") and any(i is not None and i.dtype == torch.bool for i in args[1])
        if name.partition(".")[0].removeprefix("_unique") in ("", "2", *WAITING_OPERATIONS) or is_masked:
            self.waits[name] += 1
        self.waits[name] += name == "repeat_interleave.Tensor"

        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tree_leaves(args) if torch.is_tensor(tensor)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            is_new = tensor.untyped_storage().data_ptr() not in given
            assert not (is_new and tensor.dtype == torch.float64), f"{name} made float64"
            if is_new and tensor.numel() > self.largest:
                self.times_out_of_memory += 1
                raise torch.cuda.OutOfMemoryError(f"{name} asked for {tensor.numel()} numbers")
        return result


class Transfers(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", None) in WAITING_METHODS:
            self.waits[func.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def as_a_device(monkeypatch, rows=10_000, largest=10**9):
    """Plan as for a device, in pieces of `rows` rollouts. The twin, which stays on the CPU, is left out."""
    waits = Counter()
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "ON_CPU", sweep.Capacity(2**22, rows, series=64, may_wait=False))
        patch.setattr(routes, "double_twin", lambda model, sample: None)
        with Transfers(waits), Operations(waits, largest) as operations:
            yield operations
