"""Where each layer's keys and values sit inside a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from .retention import PAGE_TOKENS, Retention, pages_for
from .settings import CacheFormat

SLICE_ALIGNMENT = 128
SCALE_BYTES = 4


@dataclass(frozen=True)
class AttentionShape:
    """Absorbed MLA is one KV head whose key is the rotary key and whose value is the latent."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    retention: Retention
    latent: bool = False

    def token_bytes(self, cache_format: CacheFormat, itemsize: int) -> int:
        values = self.key_dim + self.value_dim
        return self.kv_heads * (values * itemsize if cache_format == "auto" else values + 2 * SCALE_BYTES)


@dataclass(frozen=True)
class LayerSlice:
    """The order of the bytes inside belongs to the backend."""

    shape: AttentionShape
    lane: int
    offset: int
    nbytes: int


@dataclass(frozen=True)
class CacheLayout:
    format: CacheFormat
    layers: tuple[LayerSlice, ...]
    lanes: tuple[Retention, ...]
    page_bytes: int

    @property
    def token_bytes(self) -> int:
        """What a token costs while every lane keeps it."""
        return self.page_bytes * len(self.lanes) // PAGE_TOKENS

    def pages_holding(self, tokens: int) -> int:
        return pages_for(tokens) * len(self.lanes)

    def tokens_held(self, pages: int) -> int:
        return pages // len(self.lanes) * PAGE_TOKENS

    def peak_pages(self, length: int, chunk: int) -> int:
        return sum(lane.peak_pages(length, chunk) for lane in self.lanes)


def plan_layout(shapes: Sequence[AttentionShape], cache_format: CacheFormat, itemsize: int) -> CacheLayout:
    """Packs layers into lanes of one retention rule each. All lanes draw pages of one size from one pool."""
    sizes = [
        -(-PAGE_TOKENS * shape.token_bytes(cache_format, itemsize) // SLICE_ALIGNMENT) * SLICE_ALIGNMENT
        for shape in shapes
    ]
    by_rule = sorted(range(len(shapes)), key=lambda layer: (shapes[layer].retention, -sizes[layer]))
    rules = [list(layers) for _, layers in groupby(by_rule, key=lambda layer: shapes[layer].retention)]

    def pack(capacity: int) -> list[list[int]]:
        lanes: list[list[int]] = []
        for layers in rules:
            first = len(lanes)
            for layer in layers:
                fits = (lane for lane in lanes[first:] if filled(lane) + sizes[layer] <= capacity)
                if (lane := next(fits, None)) is None:
                    lanes.append(lane := [])
                lane.append(layer)
        return lanes

    def filled(lane: list[int]) -> int:
        return sum(sizes[layer] for layer in lane)

    def cost(lanes: list[list[int]]) -> float:
        # Each lane is one more page table, so it must save 1% of the bytes.
        return len(lanes) * max(map(filled, lanes)) * 1.01 ** len(lanes)

    capacities = {filled(layers[:count]) for layers in rules for count in range(1, len(layers) + 1)}
    lanes = min((pack(capacity) for capacity in sorted(capacities)), key=cost)
    slices = {
        layer: LayerSlice(shapes[layer], index, filled(lane[:place]), sizes[layer])
        for index, lane in enumerate(lanes)
        for place, layer in enumerate(lane)
    }
    return CacheLayout(
        format=cache_format,
        layers=tuple(slices[layer] for layer in range(len(shapes))),
        lanes=tuple(shapes[lane[0]].retention for lane in lanes),
        page_bytes=max(map(filled, lanes)),
    )
