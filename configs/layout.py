"""Where each layer's keys and values sit inside a page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from .retention import PAGE_TOKENS, Retention, pages_for
from .settings import CacheFormat

SLICE_ALIGNMENT = 128
SCALE_BYTES = 4
FIRST_TOKEN = Retention(sink=1, recent=0)


@dataclass(frozen=True)
class AttentionShape:
    """Absorbed MLA is one KV head whose key is the rotary key and whose value is the latent."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    retention: Retention
    latent: bool = False

    def page_bytes(self, cache_format: CacheFormat, itemsize: int) -> int:
        values = self.key_dim + self.value_dim
        match cache_format:
            case "auto":
                by_head = PAGE_TOKENS * values * itemsize
            case "int8" | "fp8":  # and an fp32 scale for each key and value
                by_head = PAGE_TOKENS * (values + 2 * SCALE_BYTES)
            case "int4":  # and the page's mean key in 16 bits
                by_head = PAGE_TOKENS * (values // 2 + 2 * SCALE_BYTES) + 2 * self.key_dim
        return self.kv_heads * by_head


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
    # Only int4 has these. Token 0's exact KV is in lanes of its own, so that it travels with the first page.
    first_tokens: tuple[LayerSlice, ...] = ()
    tails: "CacheLayout | None" = None  # the exact pages that are being filled, outside the arena

    @property
    def token_bytes(self) -> int:
        """What a token costs while every lane keeps it."""
        return self.page_bytes * self._growing_lanes // PAGE_TOKENS

    def pages_holding(self, tokens: int) -> int:
        return sum(pages_for(tokens) if lane.recent else 1 for lane in self.lanes)

    def tokens_held(self, pages: int) -> int:
        return max(0, pages - len(self.lanes) + self._growing_lanes) // self._growing_lanes * PAGE_TOKENS

    def peak_pages(self, length: int, chunk: int) -> int:
        return sum(lane.peak_pages(length, chunk) for lane in self.lanes)

    def tail_bytes(self, rows: int, chunk: int) -> int:
        """Two pages for each slot, as a step may close one and open the next, and those that it fills whole."""
        return self.tails.page_bytes * (2 * rows + chunk // PAGE_TOKENS) if self.tails else 0

    @property
    def _growing_lanes(self) -> int:
        return sum(lane.recent > 0 for lane in self.lanes)


def plan_layout(shapes: Sequence[AttentionShape], cache_format: CacheFormat, itemsize: int) -> CacheLayout:
    """Packs layers into lanes of one retention rule each. All lanes draw pages of one size from one pool."""
    sizes = [_aligned(shape.page_bytes(cache_format, itemsize)) for shape in shapes]
    lanes = _pack_lanes([shape.retention for shape in shapes], sizes)
    rules = [shapes[lane[0]].retention for lane in lanes]
    page_bytes = max(sum(sizes[layer] for layer in lane) for lane in lanes)
    layers = _slices(shapes, sizes, lanes, 0)
    if cache_format != "int4":
        return CacheLayout(cache_format, layers, tuple(rules), page_bytes)

    exact = [_aligned(shape.page_bytes("auto", itemsize)) for shape in shapes]
    tails = CacheLayout("auto", _slices(shapes, exact, [range(len(shapes))], 0), (Retention(),), sum(exact))
    one_token = [_aligned(size // PAGE_TOKENS) for size in exact]
    first_lanes = _first_fit(range(len(shapes)), one_token, page_bytes)
    first_tokens = _slices(shapes, one_token, first_lanes, len(lanes))
    return CacheLayout("int4", layers, (*rules, *[FIRST_TOKEN] * len(first_lanes)), page_bytes, first_tokens, tails)


def _pack_lanes(rules: Sequence[Retention], sizes: Sequence[int]) -> list[list[int]]:
    ordered = sorted(range(len(rules)), key=lambda layer: (rules[layer], -sizes[layer]))
    by_rule = [list(layers) for _, layers in groupby(ordered, key=rules.__getitem__)]
    capacities = {total for layers in by_rule for total in accumulate(sizes[layer] for layer in layers)}

    def cost(lanes: list[list[int]]) -> float:
        # Each lane is one more page table, so it must save 1% of the bytes.
        return len(lanes) * max(sum(sizes[layer] for layer in lane) for lane in lanes) * 1.01 ** len(lanes)

    packings = (
        [lane for layers in by_rule for lane in _first_fit(layers, sizes, capacity)] for capacity in sorted(capacities)
    )
    return min(packings, key=cost)


def _first_fit(layers: Iterable[int], sizes: Sequence[int], capacity: int) -> list[list[int]]:
    lanes: list[list[int]] = []
    for layer in layers:
        fitting = (lane for lane in lanes if sum(sizes[other] for other in lane) + sizes[layer] <= capacity)
        if (lane := next(fitting, None)) is None:
            lanes.append(lane := [])
        lane.append(layer)
    return lanes


def _slices(
    shapes: Sequence[AttentionShape], sizes: Sequence[int], lanes: Sequence[Sequence[int]], first_lane: int
) -> tuple[LayerSlice, ...]:
    slices = {
        layer: LayerSlice(shapes[layer], index, sum(sizes[other] for other in lane[:place]), sizes[layer])
        for index, lane in enumerate(lanes, first_lane)
        for place, layer in enumerate(lane)
    }
    return tuple(slices[layer] for layer in range(len(shapes)))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // SLICE_ALIGNMENT) * SLICE_ALIGNMENT
