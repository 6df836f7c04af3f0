"""CUDA graphs on a CPU: records a step's operations once, then repeats exactly those.

As in a real graph, every address, shape, grid and scalar is frozen when it is recorded, no Python of the step
runs again, and reading a value back to the host is an error.
"""

from contextlib import contextmanager
from functools import partial

import torch
from octavo.engine.device import Device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

# On a CPU these never reach the dispatcher. On a GPU each copies to or from the host.
HOST_COPIES = {"tolist", "numpy", "cpu", "__array__", "__repr__", "tensor", "as_tensor", "new_tensor"}
INDEXING = {"index", "index_put", "index_put_"}


class HostSync(RuntimeError):
    pass


def _frozen(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _waits_for_the_device(operation, args):
    if operation.overloadpacket.__name__ in INDEXING:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    gives_a_number = any(str(result.type) in ("bool", "number") for result in operation._schema.returns)
    return gives_a_number or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)


class _NoHostCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in HOST_COPIES:
            raise HostSync(function.__name__)
        return function(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._tape = []  # (a call, the tensors that take its results)
        with self._recording_launches(), _NoHostCopies(), self:
            self._result = work()

    def replay(self):
        for call, targets in self._tape:
            results = call()
            for target, result in zip(targets, _tensors(results), strict=False):
                target.copy_(result)
        return self._result

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if _waits_for_the_device(operation, args):
            raise HostSync(str(operation))
        call = partial(operation, *_frozen(args), **_frozen(kwargs or {}))
        result = operation(*args, **(kwargs or {}))
        is_view = operation.is_view and _shares_memory(args[0], result)
        if not is_view and "empty" not in operation.__name__:
            self._tape.append((call, [] if operation._schema.is_mutable else _frozen(_tensors(result))))
        return result

    @contextmanager
    def _recording_launches(self):
        run = InterpretedFunction.run

        def record(kernel, *args, **kwargs):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self._tape.append((partial(run, kernel, *_frozen(args), **kwargs), []))
                run(kernel, *args, **kwargs)

        InterpretedFunction.run = record
        try:
            yield
        finally:
            InterpretedFunction.run = run


def _shares_memory(source, result):
    """`reshape` and `to` count as views, but may copy."""
    return _tensors(result)[0].untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


class ReplayingDevice(Device):
    has_graphs, depth = True, 2

    def capture(self, work):
        return Recording(work).replay
