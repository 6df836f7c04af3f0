"""One rank: loads its slice of the model, makes the pool of the memory that is left, and runs steps."""

import os
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import Progress

from ..configs import budget
from ..configs.blueprint import Blueprint
from ..configs.budget import GIB, MAX_DRAFT_ROWS, SHORT_ROW, size_text
from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.machine import free_ram
from ..configs.settings import EngineSettings
from ..configs.tensors import WHOLE, Shard, weight_bytes
from ..kernels.backend import Bucket, load_backend
from ..models.decoder import Decoder
from ..models.loader import Loader
from ..models.sources import CheckpointSource, DummySource
from ..scheduler.step import Step, Transfer
from .device import Device
from .graphs import choose_buckets
from .host_tier import HostTier, Least, Polled
from .messages import EngineInfo
from .runner import Pending, Runner
from .sampler import Picks
from .warmup import WarmUp

GPU_SLACK_BYTES = GIB // 2  # for the graphs themselves, and for fragments that the allocator cannot use


class Worker:
    """Its public methods are the calls that every rank makes together."""

    def __init__(self, blueprint: Blueprint, device: Device, shard: Shard = WHOLE, least: Least = list) -> None:
        settings, model, longest = blueprint.settings, blueprint.model, blueprint.max_length
        self.settings, self.device, self.shard = settings, device, shard
        self._gpu_bytes, self._free_at_start = device.total_bytes(), device.free_bytes()
        on_gpu = self._gpu_bytes is not None
        backend, interpreted = _pick_backend(settings, on_gpu)
        dtype = device.pick_dtype(blueprint)
        self.layout = layout = blueprint.layout(dtype.itemsize, shard)
        self.limits = limits = budget.batch_limits(settings, self._gpu_bytes)
        self.max_draft_rows = min(MAX_DRAFT_ROWS, limits.rows) if settings.speculation else 0
        weights = weight_bytes(model, dtype.itemsize, shard, keep_fp8=backend == "triton")
        if weights > (room := self._room(self._free_at_start)):
            advice = "Spread them with --tensor-parallel-size, or pick a smaller or FP8" if on_gpu else "Pick a smaller"
            raise OctavoError(
                f"The model's weights need {size_text(weights)}, and {device.name} has {size_text(room)} to give. "
                f"{advice} checkpoint."
            )
        self.runner = Runner(self._load(blueprint, backend, dtype), layout, device, limits, longest)
        least([0])  # waits for the other ranks, without the time limit of the model's own collectives

        if on_gpu and settings.self_check:  # while the pool's memory is still free
            from .self_check.parts import self_check  # loads Triton

            self_check(self.runner.model, layout, device, settings, limits.tokens)
        warm_up = WarmUp(self.runner, limits, longest)
        replays = device.has_graphs and not settings.enforce_eager
        graphs = choose_buckets(limits, self.max_draft_rows) if replays else []
        pages = self._pool_pages(warm_up, graphs, longest)
        ram = free_ram() - (0 if on_gpu else pages * layout.page_bytes * shard.ranks)
        host_bytes = budget.host_tier_bytes(settings, layout, pages, on_gpu, ram) // shard.ranks
        pages, host_bytes = least([pages, host_bytes])
        max_length = budget.fit_context(settings, longest, layout, pages, limits.tokens)
        if max_length < longest and shard.rank == 0:
            log.warning("The pool holds a context of %d tokens, of the model's %d", max_length, longest)
        self.runner.allocate(pages)
        if on_gpu:
            warm_up.run_every_kind()
        elif not interpreted:  # loads the compiled kernels
            warm_up.run([1, min(limits.tokens, 2 * SHORT_ROW)][-limits.rows :])
        if backend == "cpu" and shard.ranks == 1 and not settings.enforce_eager:
            self.runner.record_small_steps()
        for bucket in graphs:
            warm_up.capture(bucket)
        if on_gpu:
            # Captures empty torch's cache. Refilled by ever larger steps, it would hold blocks that none can use.
            warm_up.run_largest()
        self.host = HostTier(device, self.runner.arena, host_bytes, least)
        if settings.host_cache_gb:  # a size that the user chose is pinned at once, and not as it is needed
            self.host.memory.grow(self.host.memory.most_pages)
        self.info = EngineInfo(
            device=device.name,
            backend=backend,
            dtype=(dtype_name := str(dtype).removeprefix("torch.")),
            cache_dtype=dtype_name if layout.format == "auto" else layout.format,
            vocab_size=model.vocab_size,
            max_model_len=max_length,
            max_num_seqs=limits.rows,
            max_num_batched_tokens=limits.tokens,
            weight_bytes=weights,
            page_bytes=layout.page_bytes,
            device_pages=pages,
            host_pages=self.host.memory.most_pages,
            kv_cache_tokens=layout.tokens_held(pages),
            interpreted=interpreted,
        )

    def forward(self, step: Step) -> None:
        self.runner.forward(step)

    def sample(self, picks: Picks) -> Pending:
        return self.runner.sample(picks)

    def start_transfers(self, transfers: Sequence[Transfer]) -> None:
        self.host.start(transfers)

    def poll_transfers(self, wait: bool, wanted_host_pages: int) -> Polled:
        return self.host.poll(wait, wanted_host_pages)

    def close(self) -> None:
        self.host.close()
        self.runner.close()

    def _load(self, blueprint: Blueprint, name: str, dtype: torch.dtype) -> Decoder:
        device, model, checkpoint = self.device.torch_device, blueprint.model, blueprint.checkpoint
        backend = load_backend(name, device, dtype, self.layout)
        source = (
            DummySource(model)
            if self.settings.load_format == "dummy"
            else CheckpointSource(checkpoint, model, self.shard)
        )
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=self.shard.rank > 0 or not console.is_terminal) as bar:
            task = bar.add_task("Loading weights", total=len(source.specs))
            loader = Loader(source, backend, device, dtype, self.shard, lambda: bar.advance(task))
            return Decoder(model, self.layout, loader, blueprint.max_length)

    def _pool_pages(self, warm_up: WarmUp, graphs: list[Bucket], longest: int) -> int:
        device, layout = self.device, self.layout
        if self._gpu_bytes is None:
            room = self._room(device.free_bytes()) - layout.tail_bytes(*self.limits)
            one_context = layout.peak_pages(longest, self.limits.tokens) * layout.page_bytes
            cap = min(room // 2, max(budget.CPU_POOL_BYTES, one_context))
        else:
            reserve = GPU_SLACK_BYTES + device.peak_bytes(warm_up.run_largest)
            if graphs:  # their pool holds the largest one's tensors for good
                reserve += device.peak_bytes(lambda: warm_up.run_like(graphs[0]))
            room = cap = self._room(device.free_bytes()) - reserve
        return budget.pool_pages(self.settings, layout, room, cap)

    def _room(self, free: int) -> int:
        """What this rank may still allocate, when the device has `free` bytes."""
        if self._gpu_bytes is None:
            return free // self.shard.ranks
        allowed = int(self.settings.gpu_memory_utilization * self._gpu_bytes)
        return min(free, allowed - (self._free_at_start - free))


def _pick_backend(settings: EngineSettings, on_gpu: bool) -> tuple[str, bool]:
    name = settings.backend if settings.backend != "auto" else "triton" if on_gpu else "cpu"
    interpreted = name == "triton" and not on_gpu
    if name == "cpu" and on_gpu:
        raise OctavoError("--backend cpu needs --device cpu.")
    if interpreted and os.environ.get("TRITON_INTERPRET") != "1":
        raise OctavoError("--backend triton needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU.")
    return name, interpreted
