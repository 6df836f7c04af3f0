"""Compiles real Triton launches for a GPU that is not there, and reads what the compiler made.

It needs a process in which Triton was imported without TRITON_INTERPRET. Tensors are on the meta device.
"""

import collections
import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from .sass import parse, wgmma_hazards

# Compute capability: (the shared memory that one program may ask for, multiprocessors).
GPUS = {80: (166912, 108), 89: (101376, 142), 90: (232448, 132), 100: (232448, 148)}


@dataclass
class Launch:
    kernel: triton.compiler.CompiledKernel
    grid: tuple

    @property
    def name(self):
        return self.kernel.name

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    @property
    def registers(self):
        return int(re.search(r"REG:(\d+)", _dump(self.kernel, "-res-usage"))[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"STACK:(\d+)", _dump(self.kernel, "-res-usage"))[1])

    @property
    def sass(self):
        return _dump(self.kernel, "-sass")

    @property
    def machine_code(self):
        hazards = [f"{write} while {wgmma}" for wgmma, write in wgmma_hazards(parse(self.sass))]
        return {"registers": self.registers, "spilled_bytes": self.spilled_bytes, "loop": self.loop, "hazards": hazards}

    @property
    def loop(self):
        """How often each instruction stands in the innermost loop that multiplies and loads ahead.

        A short loop may have been unrolled, and then this counts the whole kernel.
        """
        code = parse(self.sass)
        backward = [jump for jump in code if jump.target is not None and jump.target < jump.address]
        loops = [[each.opcode for each in code if jump.target <= each.address <= jump.address] for jump in backward]
        main = (ops for ops in loops if all(any(kind in op for op in ops) for kind in ("MMA", "LDGSTS")))
        return collections.Counter(min(main, key=len, default=[each.opcode for each in code]))


@functools.cache
def _dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        result = subprocess.run([triton.knobs.nvidia.cuobjdump.path, flag, file.name], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr  # otherwise it holds only warnings about the file's format
    return result.stdout


@contextlib.contextmanager
def absent_gpu(capability):
    """Yields a list that gets every launch, compiled and not run."""
    shared_limit, multiprocessors = GPUS[capability]
    properties = {"max_shared_mem": shared_limit, "multiprocessor_count": multiprocessors}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    launches, run, active = [], JITFunction.run, triton.runtime.driver._active

    def compile_only(function, *args, grid, warmup, **kwargs):
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        assert devices == {"meta"}, f"{function.__name__} got tensors on {devices}"
        assert all(size <= 65535 for size in grid[1:]), f"{function.__name__} has the grid {grid}"
        launch = Launch(run(function, *args, grid=grid, warmup=True, **kwargs), grid)
        assert launch.shared_bytes <= shared_limit, f"{launch.name} needs {launch.shared_bytes} shared bytes"
        assert (launch.kernel.metadata.tmem_size or 0) <= 512, f"{launch.name} needs too much tensor memory"
        launches.append(launch)
        return launch.kernel

    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_only
    try:
        yield launches
    finally:
        JITFunction.run = run
        triton.runtime.driver.set_active(active)
