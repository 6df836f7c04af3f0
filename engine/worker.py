"""One rank's start-up: loads its slice of the model, measures what is left, and makes the pool of that."""

import logging
import os
from collections.abc import Callable

import torch
from rich.console import Console
from rich.progress import Progress

from ..configs import budget
from ..configs.architecture import Architecture
from ..configs.budget import GIB, gib
from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError
from ..configs.layout import plan_layout
from ..configs.settings import EngineSettings
from ..configs.tensors import WHOLE, Shard, weight_bytes
from ..kernels.backend import SHORT_ROW, load_backend
from ..models.decoder import Decoder
from ..models.loader import Loader
from ..models.sources import CheckpointSource, DummySource
from .device import Device
from .host_tier import HostTier
from .messages import EngineInfo
from .runner import Runner
from .warmup import WarmUp, buckets

log = logging.getLogger("octavo")

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_DRAFT_ROWS = 16
GPU_SLACK_BYTES = GIB // 2  # for the graphs themselves, and for fragments that the allocator cannot use


class Worker:
    """`least` gives the smallest of a number over all ranks, so that they settle on the same sizes."""

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        model: Architecture,
        device: Device,
        shard: Shard = WHOLE,
        least: Callable[[int], int] = int,
    ) -> None:
        self._settings, self._device, self._shard = settings, device, shard
        self._gpu_bytes, self._free_at_start = device.total_bytes(), device.free_bytes()
        on_gpu = self._gpu_bytes is not None
        backend_name, interpreted = _pick_backend(settings, on_gpu)
        dtype = DTYPES.get(settings.dtype) or device.best_dtype(DTYPES.get(model.dtype, torch.float32))
        shapes = [shard.attention(shape) for shape in model.attention_shapes]
        self.layout = layout = plan_layout(shapes, settings.kv_cache_dtype, dtype.itemsize)
        limits, longest = (
            budget.batch_limits(settings, self._gpu_bytes),
            budget.context_limit(settings, model),
        )
        self.max_draft_rows = min(MAX_DRAFT_ROWS, limits.rows) if settings.speculation else 0

        weights = weight_bytes(model, dtype.itemsize, shard, keep_fp8=backend_name == "triton")
        if weights > (room := self._room(self._free_at_start)):
            raise OctavoError(
                f"The model's weights need {gib(weights)}, and {device.name} has {gib(room)} to give. "
                "Spread them with --tensor-parallel-size, or pick a smaller or FP8 checkpoint."
            )
        backend = load_backend(backend_name, device.torch_device, dtype, layout)
        source = (
            DummySource(model) if settings.load_format == "dummy" else CheckpointSource(checkpoint, model)
        )
        console = Console(stderr=True)
        with Progress(
            console=console, transient=True, disable=shard.rank > 0 or not console.is_terminal
        ) as bar:
            task = bar.add_task("Loading weights", total=len(source.specs))
            loader = Loader(source, backend, device.torch_device, dtype, shard, lambda: bar.advance(task))
            self.runner = Runner(Decoder(model, layout, loader, longest), layout, device, limits, longest)

        warm_up = WarmUp(self.runner, limits, longest)
        graphs = (
            buckets(limits, self.max_draft_rows) if device.has_graphs and not settings.enforce_eager else []
        )
        if on_gpu:
            reserve = GPU_SLACK_BYTES + device.peak_bytes(warm_up.run_largest)
            if graphs:  # their pool holds the largest one's tensors for good
                reserve += device.peak_bytes(lambda: warm_up.run([graphs[0].width] * graphs[0].rows))
            room = cap = self._room(device.free_bytes()) - reserve
        else:
            room = self._room(device.free_bytes())
            one_context = layout.peak_pages(longest, limits.tokens) * layout.page_bytes
            cap = min(room // 2, max(budget.CPU_POOL_BYTES, one_context))
        pages = least(budget.pool_pages(settings, layout, room, cap))
        max_length = budget.fit_context(settings, longest, layout, pages, limits.tokens)
        ram = budget.free_ram() - (0 if on_gpu else pages * layout.page_bytes * shard.ranks)
        host_bytes = least(budget.host_tier_bytes(settings, on_gpu, ram) // shard.ranks)

        self.runner.allocate(pages)
        if on_gpu:
            warm_up.run_every_kind()
        elif not interpreted:
            warm_up.run([1, min(limits.tokens, 2 * SHORT_ROW)][-limits.rows :])
        for bucket in graphs:
            warm_up.capture(bucket)
        self.host = HostTier(device, self.runner.arena, host_bytes)
        self.info = EngineInfo(
            device=device.name,
            backend=backend_name,
            dtype=str(dtype).removeprefix("torch."),
            vocab_size=model.vocab_size,
            max_model_len=max_length,
            max_num_seqs=limits.rows,
            max_num_batched_tokens=limits.tokens,
            weight_bytes=weights,
            page_bytes=layout.page_bytes,
            device_pages=pages,
            host_pages=self.host.planned_pages,
            kv_cache_tokens=layout.tokens_held(pages),
            interpreted=interpreted,
        )
        if max_length < longest and shard.rank == 0:
            log.warning("The pool holds a context of %d tokens, of the model's %d", max_length, longest)

    def _room(self, free: int) -> int:
        """What this rank may still allocate, when the device has `free` bytes."""
        if self._gpu_bytes is None:
            return free // self._shard.ranks
        allowed = int(self._settings.gpu_memory_utilization * self._gpu_bytes)
        return min(free, allowed - (self._free_at_start - free))


def _pick_backend(settings: EngineSettings, on_gpu: bool) -> tuple[str, bool]:
    name = settings.backend if settings.backend != "auto" else "triton" if on_gpu else "cpu"
    interpreted = name == "triton" and not on_gpu
    if name == "cpu" and on_gpu:
        raise OctavoError("--backend cpu needs --device cpu.")
    if interpreted and os.environ.get("TRITON_INTERPRET") != "1":
        raise OctavoError("--backend triton needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU.")
    return name, interpreted
