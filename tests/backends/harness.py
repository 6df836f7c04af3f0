"""Drives a backend as the engine does, but with the worst memory that the contract allows."""

from dataclasses import dataclass

import numpy as np
import torch
from octavo.configs.layout import AttentionShape, plan_layout
from octavo.configs.retention import PAGE_TOKENS, Retention, pages_for
from octavo.kernels.backend import Batch, Rope, Rows, load_backend
from support import oracle

# Of the largest expected value.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
EIGHT_BIT_TOLERANCE = {"auto": 0, "int8": 0.03, "fp8": 0.12}
WILD_PAGE = 2**30


def shape_of(heads, kv_heads, key_dim, value_dim=None, latent=False, **retention):
    return AttentionShape(heads, kv_heads, key_dim, value_dim or key_dim, Retention(**retention), latent)


GQA = shape_of(4, 2, 32)
MLA = shape_of(4, 1, 16, 64, latent=True)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max(), f"off by {error:.3g} of {expected.abs().max():.3g}"


@dataclass
class Rig:
    name: str
    device: torch.device

    @property
    def interpreted(self):
        return self.name == "triton" and self.device.type == "cpu"

    def backend(self, dtype=torch.float32, layout=None):
        return load_backend(self.name, self.device, dtype, layout or plan_layout([GQA], "auto", dtype.itemsize))

    def put(self, x):
        return None if x is None else x.to(self.device, copy=True)

    def strided(self, x):
        """The same values as a slice of a wider tensor of NaN."""
        wide = torch.full((*x.shape[:-1], x.shape[-1] + 16), torch.nan, dtype=x.dtype, device=self.device)
        return wide[..., 16:].copy_(x)


class Pool:
    """Random sequences in the second layer of a NaN-filled arena, on shuffled pages.

    `shared` lists (slots, tokens) that start with the same pages. `skipped_pages` lie untouched below.
    """

    def __init__(self, rig, shape, lengths, dtype=torch.float32, cache_format="auto", shared=(), skipped_pages=0):
        self.rig, self.shape, self.dtype, self.format = rig, shape, dtype, cache_format
        layout = plan_layout([shape, shape], cache_format, dtype.itemsize)
        self.backend, self.layer = rig.backend(dtype, layout), layout.layers[1]
        width = pages_for(max(lengths))
        count = len(lengths) * width
        arena = torch.empty(skipped_pages + count, layout.page_bytes, dtype=torch.uint8, device=rig.device)
        self.bytes = arena[skipped_pages:].fill_(0xFF)
        self.pages = torch.randperm(count).int().view(-1, width) + skipped_pages
        self.table = rig.put(torch.full((len(lengths), width + 1), WILD_PAGE, dtype=torch.int32))
        self.cache = self._open(layout, arena)
        angles = oracle.rope_angles(max(lengths), shape.key_dim)
        self.rope = Rope(rig.put(torch.cat([angles.cos(), angles.sin()], 1).float()), adjacent=shape.latent)
        self.scale = (shape.key_dim + shape.value_dim * shape.latent) ** -0.5
        self.q, self.q_latent, self.k, self.v = (
            [torch.randn(length, heads, dim).to(dtype) for length in lengths]
            for heads in (shape.heads, shape.kv_heads)
            for dim in (shape.key_dim, shape.value_dim)
        )
        self.written = [0] * len(lengths)
        for (first, *others), tokens in shared:
            for slot in others:
                self.k[slot][:tokens], self.v[slot][:tokens] = self.k[first][:tokens], self.v[first][:tokens]
                self.pages[slot, : tokens // PAGE_TOKENS] = self.pages[first, : tokens // PAGE_TOKENS]
                self.written[slot] = tokens

    def _open(self, layout, arena):
        return self.backend.open_cache(self.layer, arena, self.table)

    def write(self, counts, groups=(), bucket=None):
        """Stores the next tokens of each {slot: count}. Returns the turned queries and the batch."""
        spans = {slot: range(self.written[slot], self.written[slot] + count) for slot, count in counts.items()}
        for slot, span in spans.items():
            needed = list(self.shape.retention.needed_pages(span.start, span.stop))
            self.table[slot] = WILD_PAGE
            self.table[slot, needed] = self.rig.put(self.pages[slot, needed])
            self.written[slot] = span.stop
        columns = (list(spans), list(counts.values()), [span.stop for span in spans.values()])
        groups = [(np.array(rows, np.int32), tokens) for rows, tokens in groups]
        work = self.backend.plan(Rows(*(np.array(column, np.int32) for column in columns), groups, bucket))
        assert all(array.dtype.itemsize == 4 for array in work.values())
        padding = bucket.tokens - sum(counts.values()) if bucket else 0
        positions = [position for span in spans.values() for position in span] + [0] * padding
        slots = [slot for slot, span in spans.items() for _ in span] + [-1] * padding
        batch = Batch(
            *(self.rig.put(torch.tensor(column, dtype=torch.int32)) for column in (positions, slots)),
            {name: self.rig.put(torch.from_numpy(array)) for name, array in work.items()},
        )
        q, k, v = (self._packed(source, counts, padding) for source in (self.q, self.k, self.v))
        return self.backend.write_kv(q, k, v, self.rope, self.cache, batch), batch

    def _packed(self, source, counts, padding):
        parts = [source[slot][self.written[slot] - count : self.written[slot]] for slot, count in counts.items()]
        return self.rig.strided(torch.cat([*parts, parts[0].new_full((padding, *parts[0].shape[1:]), torch.nan)]))

    def step(self, counts, groups=(), bucket=None):
        """Writes, attends, and holds every row to the oracle. Returns the output."""
        q, batch = self.write(counts, groups, bucket)
        total = sum(counts.values())
        q_latent = self._packed(self.q_latent, counts, len(q) - total) if self.shape.latent else None
        out = self.backend.attend(q, self.cache, batch, self.scale, q_latent)
        assert out.is_contiguous() and out.dtype == self.dtype and len(out) == len(q)
        sizes = list(counts.values())
        for row in zip(counts, q[:total].split(sizes), out[:total].split(sizes), strict=True):
            self._check(*row)
        return out[:total]

    def _check(self, slot, turned, actual):
        end, tolerance = self.written[slot], TOLERANCE[self.dtype]
        exact_q, exact_k = (oracle.rope(x[slot][:end], self.rope.adjacent) for x in (self.q, self.k))
        expected = self._expected(slot, exact_q[-len(actual) :], exact_k, self.v[slot][:end])
        assert_near(actual, expected, tolerance + EIGHT_BIT_TOLERANCE[self.format])
        if self.format != "auto" and self.shape.retention.is_full:
            # Much tighter: against the values that the cache holds. A kernel may round q to 8 bits.
            stored = (x.cpu() for x in self.backend.read_kv(self.cache, slot, 0, end))
            assert_near(actual, self._expected(slot, turned.cpu(), *stored), tolerance + 0.01)

    def _expected(self, slot, q, k, v):
        offset = len(k) - len(q)
        if self.shape.latent:
            q, k = torch.cat([q, self.q_latent[slot][offset : len(k)]], -1), torch.cat([k, v], -1)
        return oracle.attention(q, k, v, self.scale, offset, *self.shape.retention)[0]
