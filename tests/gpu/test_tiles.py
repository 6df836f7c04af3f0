"""The launch table's real tiles at real head sizes. The contract tests interpret other tiles, chosen for speed."""

import json
from dataclasses import dataclass

import pytest
import torch
from backends.harness import TOLERANCE, Pool, Rig, assert_near, shape_of
from backends.test_four_bits import FourBitPool
from octavo.configs.budget import SHORT_ROW
from octavo.configs.layout import plan_layout
from octavo.kernels.backend import Bucket, Matrix
from octavo.kernels.gpu.backend import TritonBackend
from octavo.kernels.gpu.launches import TABLE, Launches, find_gpu, write_table
from octavo.kernels.hadamard import hadamard
from support import oracle

GENERATIONS = json.loads(TABLE.read_text())
LLAMA, LATENT = shape_of(8, 2, 128), shape_of(16, 1, 64, 512, latent=True)


@dataclass
class TiledRig(Rig):
    """A GPU runs its own generation's tiles, and the interpreter an H100's."""

    changes: tuple = ()

    def backend(self, dtype=torch.float32, layout=None):
        entries = GENERATIONS["sm_90" if self.interpreted else find_gpu().generation]
        entries = {name: tile | {key: x for key, x in self.changes if key in tile} for name, tile in entries.items()}
        return TritonBackend(self.device, dtype, layout or plan_layout([LLAMA], "auto", 2), entries)


def pool_of(rig, shape, lengths, cache_format, shared=()):
    if cache_format == "int4":
        return FourBitPool(rig, shape, lengths, torch.bfloat16, shared)
    return Pool(rig, shape, lengths, torch.bfloat16, cache_format, shared)


@pytest.fixture
def rig(device):
    torch.manual_seed(0)
    with torch.inference_mode():
        yield TiledRig("triton", torch.device(device))


@pytest.mark.parametrize(
    ("shape", "cache_format"),
    [(LLAMA, "auto"), (LLAMA, "int8"), (LLAMA, "int4"), (LATENT, "auto"), (LATENT, "int8")],
    ids=["gqa", "gqa-int8", "gqa-int4", "mla", "mla-int8"],
)
def test_prefill_decode_drafts_and_groups(rig, shape, cache_format):
    rig.changes = (("min_keys", 64),)
    pool = pool_of(rig, shape, [300, 300, 30], cache_format, shared=[([0, 1], 160)])
    pool.write({0: 250})
    pool.step({2: 3, 1: 11, 0: 13})
    pool.step({0: 1, 1: 1, 2: 1}, [([0, 1], 160)], Bucket(4, 1))
    pool.step({0: 1, 1: 6}, [([0, 1], 160)], Bucket(2, SHORT_ROW))
    pool.step({0: 1, 1: 5, 2: 20}, [([0, 1], 160)], Bucket(4, 32))


@pytest.mark.parametrize(("heads", "size"), [(7, 96), (3, 256)])
def test_heads_that_fill_no_tile(rig, heads, size):
    pool = Pool(rig, shape_of(heads, 1, size), [90], torch.bfloat16)
    for count in (70, SHORT_ROW, 1):
        pool.step({0: count})


def test_a_token_whose_heads_need_two_tiles(rig):
    pool = Pool(rig, shape_of(128, 1, 64, 512, latent=True), [41], torch.bfloat16)
    pool.write({0: 40})
    pool.step({0: 1})
    assert pool.backend.min_shared_reads > 1 << 40, "a group would share no loads"


@pytest.mark.parametrize("cache_format", ["auto", "int4"])
@pytest.mark.parametrize("keys", [16, 64])
@pytest.mark.parametrize(("sink", "recent"), [(4, 3), (33, 70)])
def test_windows_with_tiles_smaller_and_larger_than_a_page(rig, keys, sink, recent, cache_format):
    rig.changes = ("keys", keys), ("min_keys", 32)
    pool = pool_of(rig, shape_of(2, 1, 16, sink=sink, recent=recent), [260], cache_format)
    pool.write({0: 215})
    for count in (1, 30, 1, SHORT_ROW):
        pool.step({0: count})


def test_more_groups_than_programs(rig):
    pairs = [[2 * group, 2 * group + 1] for group in range(6 if rig.interpreted else 100)]
    rows = 2 * len(pairs)
    pool = Pool(rig, shape_of(4, 2, 16), [34] * rows, torch.bfloat16, shared=[(pair, 32) for pair in pairs])
    pool.write({first: 32 for first, _ in pairs})
    pool.step(dict.fromkeys(range(rows), 1), [(pair, 32) for pair in pairs], Bucket(rows, 1))


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_experts_in_every_tile_and_more_than_one_band(rig, fp8):
    backend, experts, hidden, inner = rig.backend(torch.bfloat16), 9, 256, 192
    exact, packed = [], []
    for outputs, inputs in ((2 * inner, hidden), (hidden, inner)):
        values = torch.randn(experts, outputs, inputs).to(torch.float8_e4m3fn if fp8 else torch.bfloat16)
        scales = torch.rand(experts, outputs, 2) / 8 if fp8 else None
        exact.append(oracle.dequantize(values, scales) if fp8 else values)
        packed.append(backend.pack(Matrix(rig.put(values), None, rig.put(scales)), gated=not packed))
    for tokens in (1, 5, 50, 100, 600):
        x, weights = torch.randn(tokens, hidden).bfloat16(), torch.rand(tokens, 2)
        picks = (torch.rand(tokens, experts) * torch.arange(1, experts + 1)).topk(2).indices.int()
        out = backend.experts(rig.put(x), rig.put(picks), rig.put(weights), *packed)
        some = slice(None, None, 1 + tokens // 40)
        assert_near(out[some], oracle.experts(x[some], picks[some], weights[some], *exact), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("size", [128, 96])
def test_queries_turn_by_the_shared_hadamard_matrix(rig, size):
    pool = Pool(rig, shape_of(2, 1, size), [5], cache_format="int8")
    assert_near(pool.write({0: 5})[0], oracle.rope(pool.q[0], False) @ hadamard(size).double(), 1e-5)


@pytest.mark.parametrize("cache_format", ["int8", "int4"])
def test_a_broken_key_is_not_quantized_into_a_finite_one(rig, cache_format):
    pool = pool_of(rig, shape_of(1, 1, 16), [40], cache_format)
    pool.k[0][7, 0, 3] = torch.nan
    pool.write({0: 39})
    q, batch = pool.write({0: 1})
    assert pool.backend.attend(q, pool.cache, batch, 1.0).isnan().all()


def test_the_table_is_as_tuning_writes_it_and_has_the_same_entries_for_every_gpu(tmp_path):
    write_table(GENERATIONS, tmp_path / "table.json")
    assert (tmp_path / "table.json").read_text() == TABLE.read_text()
    assert len({frozenset(entries) for name, entries in GENERATIONS.items() if name != "interpreter"}) == 1
    assert Launches(find_gpu(), torch.bfloat16).entries in GENERATIONS.values()
