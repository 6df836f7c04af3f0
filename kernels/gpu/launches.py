"""Tile sizes for each GPU generation, from launches.json. `octavo bench kernels --tune` rewrites its entries."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from ...configs.errors import OctavoError
from ...configs.layout import AttentionShape
from .blocks import INTERPRETED, padded, power_of_two

TABLE = Path(__file__).with_name("launches.json")
SUFFIXES = {"auto": "", "int8": "_8bit", "fp8": "_8bit", "int4": "_4bit"}
LARGEST_MATMUL_TOKENS = 128
MIN_SLICE_INPUTS = 128 if INTERPRETED else 512  # a shorter slice never fills its pipeline
Entries = dict[str, dict[str, int]]


class AttentionTile(NamedTuple):
    queries: int  # at most
    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor: contexts are split until there are this many
    min_keys: int  # in a split


class MatmulTile(NamedTuple):
    channels: int
    tokens: int
    depth: int
    warps: int
    stages: int
    slices: int = 1  # of the inputs, each with programs of its own. Never in the table.


class Gpu(NamedTuple):
    capability: int
    multiprocessors: int
    generation: str  # its key in the table


def find_gpu() -> Gpu:
    if INTERPRETED:
        return Gpu(90, 4, "interpreter")
    driver: Any = triton.runtime.driver.active
    capability = driver.get_current_target().arch
    if capability < 80:
        raise OctavoError(f"Octavo needs a GPU of compute capability 8.0 or more, not {capability / 10}.")
    properties = driver.utils.get_device_properties(driver.get_current_device())
    # Consumer chips of every generation have about 100 KiB of shared memory, as sm_89 has.
    is_small = properties["max_shared_mem"] < 160 << 10
    generation = 89 if is_small else min(capability // 10 * 10, 100)
    return Gpu(capability, properties["multiprocessor_count"], f"sm_{generation}")


class Launches:
    """Entries are for 16-bit models, and heads of 128 or latents of 512. fp32 has no tensor cores to tile for."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, entries: Entries | None = None) -> None:
        self.gpu, self._is_fp32 = gpu, dtype == torch.float32 and not INTERPRETED
        self.entries: Entries = entries or json.loads(TABLE.read_bytes())[gpu.generation]

    def attention(self, shape: AttentionShape, cache_format: str, width: int | None = None) -> AttentionTile:
        """For items of `width` tokens. By default, the tile with the most queries."""
        name = "latent_" * shape.latent + "{}" + SUFFIXES[cache_format]
        scale = max(1, padded(shape.value_dim) // (512 if shape.latent else 128))
        narrow, wide = (self._fit(name.format(kind), scale) for kind in ("decode", "prefill"))
        # Two narrow tiles beat a wide one that is mostly empty, unless each has to load a large latent.
        most = narrow.queries if shape.latent else max(narrow.queries, 32)
        return narrow if width and width * shape.heads // shape.kv_heads <= most else wide

    def dense_attention(self) -> AttentionTile:
        return self._fit("dense", 1)

    def linear(self, tokens: int, size: tuple[int, int]) -> MatmulTile:
        """For an FP8 matrix of (outputs, inputs). Token counts that round up to one power of two get one tile."""
        tokens = power_of_two(tokens)
        tile = self.matmul(tokens, True)
        # The largest tile is the quickest as long as it keeps most of the GPU busy.
        if _programs(tile, -(-tokens // tile.tokens), size) < 0.75 * self.gpu.multiprocessors:
            tile = self.matmul(min(tokens, LARGEST_MATMUL_TOKENS // 2), True)
        return self.sliced(tile, -(-tokens // tile.tokens), size)

    def matmul(self, tokens: int, eight_bit: bool) -> MatmulTile:
        """For about this many tokens to a matrix."""
        if self._is_fp32:
            return MatmulTile(32, 16, 32, 4, 2)
        return MatmulTile(**self._entry(f"matmul_{min(padded(tokens), LARGEST_MATMUL_TOKENS)}" + "_8bit" * eight_bit))

    def sliced(self, tile: MatmulTile, token_tiles: int, size: tuple[int, int]) -> MatmulTile:
        """If multiprocessors would idle, the inputs are cut so that each gets about two programs."""
        programs = _programs(tile, token_tiles, size)
        if programs >= self.gpu.multiprocessors or tile.tokens == LARGEST_MATMUL_TOKENS:
            return tile
        return tile._replace(slices=max(1, min(2 * self.gpu.multiprocessors // programs, size[1] // MIN_SLICE_INPUTS)))

    def _fit(self, name: str, scale: int) -> AttentionTile:
        tile = AttentionTile(**self._entry(name))
        if self._is_fp32:
            return tile._replace(queries=16, keys=16, warps=8, stages=1)
        tile = tile._replace(queries=max(16, tile.queries // scale), keys=max(16, tile.keys // scale))
        # With a head size over 128, a third stage of keys does not fit in shared memory.
        return tile._replace(stages=min(tile.stages, 2)) if scale > 1 and tile.keys >= 64 else tile

    def _entry(self, name: str) -> dict[str, int]:
        return self.entries.get(name) or self.entries[name.rpartition("_")[0]]


def _programs(tile: MatmulTile, token_tiles: int, size: tuple[int, int]) -> int:
    return token_tiles * -(-size[0] // tile.channels)


def write_table(table: dict[str, Entries], path: Path) -> None:
    """One entry a line, so that a tuning run reads well as a diff."""
    generations = (
        f' "{generation}": {{\n' + ",\n".join(f'  "{name}": {json.dumps(tile)}' for name, tile in entries.items())
        for generation, entries in table.items()
    )
    path.write_text("{\n" + "\n },\n".join(generations) + "\n }\n}\n")
