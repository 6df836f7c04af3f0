"""The self-check's attention: two made-up sequences that share a prefix, in a small pool of their own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...configs.budget import SHORT_ROW
from ...configs.layout import CacheLayout
from ...configs.retention import PAGE_TOKENS, Retention, pages_for
from ...configs.settings import CacheFormat
from ...kernels.backend import Batch, Bucket, ExactParts, Region, Rope, Rows
from ...models.attention import LatentAttention
from ...models.decoder import Decoder
from ..device import Device
from ..graphs import padded
from ..staging import Arrays, Graph, Tensors, upload
from . import plain
from .bounds import share_of_bound

SHARED_TOKENS = 384  # enough for a tile's loop to go round several times, and for a decode to be split
MOST_TOKENS = 512
WIDEST_WINDOW = Retention(sink=40, recent=150)  # so that the sequences outgrow it. A window's size is not compiled in.
Random = Callable[..., Tensor]  # normal values of a shape, in the model's dtype and on its device


class AttentionCheck:
    """For one layer. Each check returns its errors as shares of their bounds. `prefill` must be the first."""

    def __init__(self, model: Decoder, layout: CacheLayout, layer: int, device: Device, random: Random) -> None:
        self._backend, self._device, self._random = model.backend, device, random
        self._layer = model.blocks[layer].attention
        self._format: CacheFormat = layout.format
        shape = layout.layers[layer].shape
        if not shape.retention.is_full:
            shape = replace(shape, retention=Retention(*map(min, shape.retention, WIDEST_WINDOW)))
        self._shape = shape
        self._scale = (shape.key_dim + shape.value_dim * shape.latent) ** -0.5
        angles = 3 * random(MOST_TOKENS, shape.key_dim // 2).float()
        self._rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), model.rope.adjacent)
        # [slot, position, heads, dim]
        self._q, self._q_latent, self._k, self._v = (
            random(2, MOST_TOKENS, heads, dim)
            for heads in (shape.heads, shape.kv_heads)
            for dim in (shape.key_dim, shape.value_dim)
        )
        for x in (self._k, self._v):
            x[1, :SHARED_TOKENS] = x[0, :SHARED_TOKENS]
        self._lengths = np.array([0, SHARED_TOKENS], np.int32)
        self._cache = self._open_cache(layout, layer)

    def prefill(self) -> list[float]:
        """A fresh prompt and one on a cached prefix in the same step, then MLA's expanded attention."""
        return self._step([SHARED_TOKENS + 30, 50]) + self._expanded()

    def decode(self) -> list[float]:
        """As a graph launches it, and as an eager step does."""
        return self._step([1, 1], Bucket(4, 1)) + self._step([1, 2])

    def drafts(self) -> list[float]:
        return self._step([SHORT_ROW, 3], Bucket(2, SHORT_ROW))

    def shared_prefix(self) -> list[float]:
        return self._step([1, 1], Bucket(2, 1), grouped=True)

    def replayed_graph(self) -> list[float]:
        """Captured for one step, and replayed for another."""
        bucket = Bucket(4, 48)
        graph = Graph(self._device, self._attend, self._advance([1, 1], bucket))
        return self._compare(graph(self._advance([1, 40], bucket)), [1, 40])

    def _open_cache(self, layout: CacheLayout, layer: int) -> object:
        pages, shared = pages_for(MOST_TOKENS), SHARED_TOKENS // PAGE_TOKENS
        table = np.array([range(pages), [*range(shared), *range(pages, 2 * pages - shared)]], np.int32)
        count = int(table.max()) + 1

        def arena(pages: int, page_bytes: int) -> Tensor:
            return self._device.allocate(pages * page_bytes).view(pages, page_bytes)

        exact, on_device = None, self._device.upload(table)
        if layout.tails:
            tail = Region(layout.tails.layers[layer], arena(count, layout.tails.page_bytes), on_device)
            exact = ExactParts(tail, Region(layout.first_tokens[layer], arena(1, layout.page_bytes), on_device))
        own = replace(layout.layers[layer], shape=self._shape)
        return self._backend.open_cache(own, arena(count, layout.page_bytes), on_device, exact)

    def _step(self, counts: list[int], bucket: Bucket | None = None, grouped: bool = False) -> list[float]:
        return self._compare(self._attend(upload(self._device, self._advance(counts, bucket, grouped))), counts)

    def _advance(self, counts: list[int], bucket: Bucket | None, grouped: bool = False) -> Arrays:
        """The inputs of a step that adds these tokens to the two sequences."""
        slots, row_counts = np.arange(2, dtype=np.int32), np.array(counts, np.int32)
        starts, self._lengths = self._lengths, self._lengths + row_counts
        positions = np.concatenate(
            [np.arange(*span, dtype=np.int32) for span in zip(starts, self._lengths, strict=True)]
        )
        tokens = {"slots": slots.repeat(row_counts), "positions": positions}
        plan = self._backend.plan(Rows(slots, row_counts, self._lengths, [(slots, SHARED_TOKENS)] * grouped, bucket))
        return (padded(tokens, bucket.tokens) if bucket else tokens) | plan

    def _attend(self, inputs: Tensors) -> Tensor:
        batch = Batch(inputs["positions"], inputs["slots"], inputs)
        q, q_latent, k, v = (x[batch.slots, batch.positions] for x in (self._q, self._q_latent, self._k, self._v))
        q = self._backend.write_kv(q, k, v, self._rope, self._cache, batch)
        return self._backend.attend(q, self._cache, batch, self._scale, q_latent if self._shape.latent else None)

    def _compare(self, result: Tensor, counts: list[int]) -> list[float]:
        def expected(dtype: torch.dtype, cache_format: CacheFormat = "auto") -> Tensor:
            return torch.cat([self._plain(slot, count, dtype, cache_format) for slot, count in enumerate(counts)])

        in_format = None if self._format == "auto" else expected(torch.float32, self._format)
        return [share_of_bound(result[: sum(counts)], expected(torch.float32), expected(result.dtype), in_format)]

    def _plain(self, slot: int, count: int, dtype: torch.dtype, cache_format: CacheFormat) -> Tensor:
        q, q_latent, k, v = (
            x[slot, : self._lengths[slot]].to(dtype) for x in (self._q, self._q_latent, self._k, self._v)
        )
        q, k = plain.rope(q, self._rope), plain.rope(k, self._rope)
        k, v = plain.rounded(k, cache_format), plain.rounded(v, cache_format)
        if self._shape.latent:
            q, k = torch.cat([q, q_latent], 2), torch.cat([k, v], 2)
        return plain.attention(q[-count:], k, v, self._scale, self._shape.retention)

    def _expanded(self) -> list[float]:
        """Reading latents back from their pages, and attention over keys and values that are in none."""
        if not (isinstance(self._layer, LatentAttention) and self._shape.retention.is_full):
            return []
        stored = self._v[0, :SHARED_TOKENS]
        _, read = self._backend.read_kv(self._cache, 0, 0, SHARED_TOKENS)
        reading = share_of_bound(read, stored.float(), stored, plain.rounded(stored.float(), self._format))

        heads, latent, queries = self._shape.heads, self._layer.latent, SHARED_TOKENS // 2
        key_dim = latent.nope_dim + self._shape.key_dim
        sizes = (queries, key_dim), (SHARED_TOKENS, key_dim), (SHARED_TOKENS, latent.value_dim)
        q, k, v = (self._random(tokens, heads, dim) for tokens, dim in sizes)
        out = q.new_zeros(queries, heads, latent.value_dim, dtype=torch.float32)
        lse = out.new_full((queries, heads), -torch.inf)
        self._backend.attend_dense(q, k, v, key_dim**-0.5, SHARED_TOKENS - queries, out, lse)
        exact, in_dtype = (
            plain.attention(q.to(dtype), k.to(dtype), v.to(dtype), key_dim**-0.5, Retention())
            for dtype in (torch.float32, q.dtype)
        )
        return [reading, share_of_bound(out, exact, in_dtype)]
