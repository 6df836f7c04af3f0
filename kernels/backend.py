"""The operations that a model needs. `gpu/` and `cpu/` each offer all of them.

Activations are in the model's dtype. An input may be a view with any strides, as long as its last dimension
is contiguous. On a GPU no operation waits for the device, so all of them can be captured in a graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..configs.budget import SHORT_ROW
from ..configs.layout import CacheLayout, LayerSlice
from ..configs.routing import Routing
from ..configs.tensors import FP8_BLOCK

NO_TOKEN = -1
NO_EXPERT = -1

# Made by a backend, and opaque to everyone else.
Packed = Any
Cache = Any


class Matrix(NamedTuple):
    """A linear layer as loaded. A layer's experts are one Matrix with a leading dimension."""

    values: Tensor  # [out, in], in the model's dtype or float8_e4m3fn
    bias: Tensor | None = None  # [out]
    scales: Tensor | None = None  # fp32 multipliers of fp8 values: [out, 1] or [out, ceil(in / FP8_BLOCK)]

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values
        scales = self.scales
        if scales.shape[-1] > 1:
            scales = scales.repeat_interleave(FP8_BLOCK, -1)[..., : self.values.shape[-1]]
        return (self.values.float() * scales).to(dtype)


class Rope(NamedTuple):
    table: Tensor  # fp32 [positions, key_dim]: the cosines, then the sines
    adjacent: bool  # pairs are (2i, 2i + 1), not (i, i + key_dim / 2)


class Region(NamedTuple):
    """A layer's slice of some pages, and the table that finds them."""

    layer: LayerSlice
    arena: Tensor
    page_table: Tensor


class ExactParts(NamedTuple):
    """What the 4-bit format keeps exact.

    `write_kv` turns q, k and v by a Hadamard matrix, and stores k and v exactly in the tail. It seals each page
    whose last token is in the step: K as the page's mean plus 4-bit differences, V in 4 bits, with a scale for
    each token and head. Token 0 is left out of its page's mean, and is kept exactly in `first_token`.
    In `attend`, a query reads its own page from the tail, token 0 exactly, and the rest sealed, even if this step
    sealed them. So results do not depend on chunking. The output is turned back.
    """

    tail: Region  # exact pages; the table is valid for the pages that this step's tokens are in
    first_token: Region  # at the table's index 0, with room for one exact token


class Bucket(NamedTuple):
    """The size of a captured step: at most `rows` rows of at most `width` tokens each, padded to `tokens`."""

    rows: int
    width: int

    @property
    def is_mixed(self) -> bool:
        """Whether prompt chunks fit beside the short rows. All rows together then have at most `width` tokens."""
        return self.width > SHORT_ROW

    @property
    def tokens(self) -> int:
        return self.width if self.is_mixed else self.rows * self.width


@dataclass(frozen=True)
class Rows:
    """The rows that `attend` serves, on the host. Their tokens are packed in this order from token 0.

    Short rows come first. A row's queries are the last `count` of its `length` tokens.
    """

    slots: np.ndarray  # [rows] int32
    counts: np.ndarray
    lengths: np.ndarray
    # (short rows, tokens): in every full-attention lane these rows' first tokens have the same keys and
    # values. They are whole pages that end before the rows' queries. A row is in at most one group.
    groups: Sequence[tuple[np.ndarray, int]] = ()
    bucket: Bucket | None = None


@dataclass(frozen=True)
class Batch:
    """One step's tokens, on the device."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32; -1 marks padding, which writes nothing and may compute anything
    work: Mapping[str, Tensor]  # what `plan` returned


class Draws(NamedTuple):
    """How to sample each row of logits. All are [rows] and contiguous."""

    temperature: Tensor  # fp32; 0 takes the largest logit, the lowest id among equals
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # fp32, in (0, 1]
    min_p: Tensor  # fp32
    key_low: Tensor  # int32 bits of the noise key
    key_high: Tensor


class Backend(Protocol):
    """Built as `Backend(device, dtype, layout)`. Raises OctavoError for what the device cannot run."""

    # Reading a group's prefix once pays when (rows - 1) * tokens reaches this.
    min_shared_reads: int
    # Expanding an MLA row takes launches of its own, which pay from this many (head, query, key) triples.
    min_expanded_triples: int

    def pack(self, matrix: Matrix, gated: bool = False) -> Packed:
        """Takes the matrix over, in whatever order suits the kernels. `gated` rows are gate, then up."""
        ...

    def embed(self, tokens: Tensor, table: Packed) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once. `tokens` is int32."""
        ...

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """[tokens, in] to [tokens, out]. A gated weight gives silu(gate) * up: [tokens, out / 2].

        A plain [heads, out, in] weight, which may be any view, takes [tokens, heads, in] to [tokens, heads, out].
        """
        ...

    def logits(self, x: Tensor, weight: Packed) -> Tensor:
        """`linear` with an fp32 result, for the head and for routers."""
        ...

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """RMS norm of [tokens, dim] or [tokens, heads, dim]. Given `residual`, adds x to it and norms that."""
        ...

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32, valid even for NaN logits) and their fp32 weights: [tokens, routing.picks].

        `slots` are as in `Batch`. A backend may give padding NO_EXPERT, so that no weights are read for it.
        """
        ...

    def experts(
        self, x: Tensor, picks: Tensor, weights: Tensor, gate_up: Packed, down: Packed, shared: int = 0
    ) -> Tensor:
        """The weighted sum of each token's experts. `shared` is the routing's, and only guides the choice of tiles."""
        ...

    def open_cache(
        self, layer: LayerSlice, arena: Tensor, page_table: Tensor, exact: ExactParts | None = None
    ) -> Cache:
        """A layer's view of `arena` (uint8 [pages, page_bytes]) through its lane's int32 [slots, pages] table.

        Bytes that were never written, and table entries that the retention rule does not need, hold anything.
        """
        ...

    def plan(self, rows: Rows) -> dict[str, np.ndarray]:
        """Divides a step's attention, once for all layers, into 32-bit arrays that become `Batch.work`.

        Given a bucket, the arrays' names and shapes, and every launch, depend on the bucket alone.
        """
        ...

    def write_kv(self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, cache: Cache, batch: Batch) -> Tensor:
        """Applies RoPE to q and k, stores k and v, and returns q. Each is [tokens, its heads, its dim].

        An 8-bit cache also turns q and k by a Hadamard matrix, and scales each token's k and v by head.
        """
        ...

    def attend(self, q: Tensor, cache: Cache, batch: Batch, scale: float, q_latent: Tensor | None = None) -> Tensor:
        """Causal attention of the planned rows: contiguous [tokens, heads, value_dim].

        For MLA, `q_latent` [tokens, heads, value_dim] times the values adds to the scores.
        """
        ...

    def read_kv(self, cache: Cache, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        """A sequence's keys, as `write_kv` turned them, and values: [end - start, kv_heads, dim].

        `start` is the start of a page.
        """
        ...

    def attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, offset: int, out: Tensor, lse: Tensor
    ) -> None:
        """Merges attention over one more block of keys into fp32 `out` [tokens, heads, value_dim] and `lse`.

        For expanded MLA: every head has its own k and v. Query i sees key j if j <= i + offset, so it may
        see none. `out` starts at 0 and `lse` [tokens, heads] at -inf.
        """
        ...

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One int32 token for each row of fp32 logits, or NO_TOKEN if it has NaN, +inf or nothing finite.

        Filters apply to logits / temperature in the order top-k, top-p, min-p, and keep ties. The token is
        the survivor with the largest logit / temperature - log(-log(u)). With MurmurHash3's 32-bit finalizer
        as mix, u = ((mix(mix(id ^ key_low) + key_high) >> 9) + 0.5) / 2**23.
        """
        ...


def load_backend(name: str, device: torch.device, dtype: torch.dtype, layout: CacheLayout) -> Backend:
    # Imported here so that the GPU path never loads Numba, nor the CPU path Triton.
    if name == "triton":
        from .gpu.backend import TritonBackend

        return TritonBackend(device, dtype, layout)
    from .cpu.backend import CpuBackend

    return CpuBackend(device, dtype, layout)
