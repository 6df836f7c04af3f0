import pytest
import torch
from backends.harness import GQA, MLA, TOLERANCE, Pool, assert_near, shape_of
from octavo.configs.layout import plan_layout
from octavo.kernels.backend import Bucket
from support import oracle

SHAPES = {
    "mha": shape_of(2, 2, 64),
    "gqa": shape_of(4, 1, 128),
    "mqa": shape_of(20, 1, 16),
    "odd heads": shape_of(9, 3, 64),
    "odd size": shape_of(5, 1, 80),
    "tiny size": shape_of(2, 2, 6),
    "mla": MLA,
    "odd mla": shape_of(3, 1, 8, 40, latent=True),
}
FORMATS = ["auto", "int8", "fp8"]
both_kinds = pytest.mark.parametrize("shape", [GQA, MLA], ids=["gqa", "mla"])


def mixed_steps(pool):
    """Fresh prompts, then a decode row one past a page, a draft row across a page, and a second chunk."""
    pool.step({2: 3, 0: 32, 1: 29})
    pool.step({0: 1, 1: 5, 2: 67})


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_head_counts_and_sizes(rig, shape):
    mixed_steps(Pool(rig, shape, [33, 34, 70]))


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(rig, shape, dtype):
    mixed_steps(Pool(rig, shape, [33, 34, 70], dtype))


@pytest.mark.parametrize("name", ["odd size", "tiny size", "odd mla"])
@pytest.mark.parametrize("cache_format", ["auto", "int8"])
def test_odd_sizes_in_narrow_types(rig, name, cache_format):
    mixed_steps(Pool(rig, SHAPES[name], [33, 34, 70], torch.bfloat16, cache_format))


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cache_format", ["int8", "fp8"])
def test_eight_bit_formats(rig, shape, dtype, cache_format):
    mixed_steps(Pool(rig, shape, [33, 34, 70], dtype, cache_format))


def test_a_window_of_four_sees_four_keys(rig):
    lengths = range(3, 10)
    pool = Pool(rig, shape_of(2, 1, 16, recent=4), lengths)
    pool.step(dict(enumerate(length - 1 for length in lengths)))
    pool.step(dict.fromkeys(range(len(lengths)), 1))
    Pool(rig, pool.shape, [9]).step({0: 9})


@pytest.mark.parametrize(
    ("sink", "recent", "cache_format"), [(0, 1, "auto"), (0, 32, "auto"), (4, 45, "auto"), (40, 20, "int8")]
)
def test_windows_and_sinks_never_touch_dropped_pages(rig, sink, recent, cache_format):
    pool = Pool(rig, shape_of(2, 1, 16, sink=sink, recent=recent), [200, 200], cache_format=cache_format)
    pool.step({0: 127, 1: 150})
    pool.step({0: 1, 1: 44})
    pool.step({0: 8, 1: 1})


@pytest.mark.parametrize("shape", [shape_of(2, 1, 16), shape_of(2, 1, 16, sink=4, recent=700), MLA], ids=str)
def test_a_long_row_beside_a_short_one(rig, shape):
    length = 1100 if rig.interpreted else 9000
    pool = Pool(rig, shape, [length + 50, 50])
    pool.write({1: 5, 0: length})
    pool.step({0: 1, 1: 1})
    pool.step({0: 3})
    pool.step({0: 40})


def test_sums_over_a_long_context_are_kept_in_fp32(rig):
    length = 1100 if rig.interpreted else 40000
    pool = Pool(rig, shape_of(1, 1, 16), [length], torch.bfloat16, "int8")
    pool.q[0].zero_()
    pool.v[0].fill_(3)
    pool.write({0: length - 1})
    assert (pool.step({0: 1}) == 3).all()


@both_kinds
@pytest.mark.parametrize("cache_format", ["auto", "int8"])
def test_groups_give_what_lone_rows_do(rig, shape, cache_format):
    shared = [([0, 2, 5], 64), ([1, 4], 32)]
    pool = Pool(rig, shape, [100] * 7, cache_format=cache_format, shared=shared)
    pool.write({0: 64, 1: 40, 2: 31, 3: 20, 5: 1})
    pool.step({5: 1, 4: 1, 3: 1, 2: 4, 1: 2, 0: 1, 6: 20}, groups=[([0, 3, 5], 64), ([1, 4], 32)])


def test_a_group_of_many_rows(rig):
    rows, tokens = (18, 64) if rig.interpreted else (70, 1024)
    pool = Pool(rig, shape_of(4, 1, 16), [tokens + 8] * rows, shared=[(range(rows), tokens)])
    pool.write({0: tokens})
    pool.step({slot: 1 + slot % 3 for slot in range(rows)}, groups=[(range(rows), tokens)])


def test_a_windowed_layer_ignores_groups(rig):
    pool = Pool(rig, shape_of(2, 1, 16, recent=40), [100, 100])
    pool.write({0: 80, 1: 99})
    pool.step({0: 2, 1: 1}, groups=[([0, 1], 64)])


@both_kinds
@pytest.mark.parametrize("bucket", [Bucket(4, 1), Bucket(4, 4), Bucket(4, 48)], ids=str)
def test_padding_changes_no_row_and_no_page(rig, shape, bucket):
    arenas = []
    for padded in (None, bucket):
        torch.manual_seed(1)
        pool = Pool(rig, shape, [110] * 3, shared=[([0, 1], 32)])
        pool.write({0: 40, 1: 9, 2: 63})
        pool.step({0: 1, 1: 1, 2: min(bucket.width, 40)}, groups=[([0, 1], 32)], bucket=padded)
        arenas.append(pool.bytes)
    assert torch.equal(*arenas)


def test_a_bucket_fixes_the_shapes_of_the_plan(rig):
    pool = Pool(rig, GQA, [300] * 4, shared=[([0, 1, 2], 64)])
    pool.write({0: 290})
    plans = [
        pool.write({3: 1}, bucket=Bucket(4, 2))[1].work,
        pool.write({0: 2, 1: 1, 2: 2, 3: 1}, [([0, 1, 2], 64)], Bucket(4, 2))[1].work,
    ]
    small, large = ({name: array.shape for name, array in plan.items()} for plan in plans)
    assert small == large


@pytest.mark.parametrize("cache_format", FORMATS)
def test_writes_stay_inside_their_layer_and_pages(rig, cache_format):
    pool = Pool(rig, SHAPES["odd size"], [64, 64], torch.bfloat16, cache_format)
    pool.write({1: 33})
    touched = (pool.bytes != 0xFF).cpu()
    assert set(touched.any(1).nonzero().flatten().tolist()) == set(pool.pages[1].tolist())
    assert not touched[:, : pool.layer.offset].any()


@pytest.mark.parametrize("cache_format", ["auto", "int8"])
def test_the_top_pages_of_a_pool_past_32_bits(rig, cache_format):
    dtype = torch.bfloat16
    page_bytes = plan_layout([GQA, GQA], cache_format, dtype.itemsize).page_bytes
    pool = Pool(rig, GQA, [40], dtype, cache_format, skipped_pages=2**32 // page_bytes + 1)
    pool.step({0: 39})
    pool.step({0: 1})


@pytest.mark.parametrize("cache_format", ["int8", "fp8"])
def test_a_huge_channel_and_zero_vectors_survive_eight_bits(rig, cache_format):
    pool = Pool(rig, shape_of(2, 1, 64), [40], cache_format=cache_format)
    pool.k[0][:, :, 31] = 1000
    pool.q[0] /= 1000
    pool.k[0][5] = pool.v[0][5] = pool.v[0][6] = 0
    pool.step({0: 39})
    pool.step({0: 1})
    k, v = (x.cpu() for x in pool.backend.read_kv(pool.cache, 0, 0, 40))
    assert not k[5].any() and not v[5:7].any()
    assert k.abs().max() < 250, "the rotation spreads the channel over all 64"


def test_scores_far_apart_do_not_overflow(rig):
    pool = Pool(rig, shape_of(2, 1, 16), [100])
    pool.k[0] *= torch.linspace(1, 60, 100)[:, None, None]
    pool.step({0: 99})
    pool.step({0: 1})


@both_kinds
def test_rejected_drafts_are_overwritten(rig, shape):
    pool = Pool(rig, shape, [40])
    pool.write({0: 29})
    real = pool.k[0].clone(), pool.v[0].clone()
    pool.k[0][30:], pool.v[0][30:] = torch.nan, torch.nan
    pool.write({0: 6})
    pool.k[0], pool.v[0] = real
    pool.written[0] = 30
    pool.step({0: 1})


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_read_kv_returns_what_was_written(rig, shape, dtype):
    pool = Pool(rig, shape, [9, 75], dtype)
    q, _ = pool.write({1: 75})
    assert_near(q, oracle.rope(pool.q[1], pool.rope.adjacent), TOLERANCE[dtype])
    k, v = pool.backend.read_kv(pool.cache, 1, 32, 75)
    assert_near(k, oracle.rope(pool.k[1], pool.rope.adjacent)[32:], TOLERANCE[dtype])
    assert torch.equal(v.cpu(), pool.v[1][32:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dense_blocks_merge_into_causal_attention(rig, dtype):
    backend, queries, keys = rig.backend(dtype), 45, 100
    q, k, v = (torch.randn(count, 3, dim).to(dtype) for count, dim in [(queries, 48), (keys, 48), (keys, 32)])
    out, lse = rig.put(torch.zeros(queries, 3, 32)), rig.put(torch.full((queries, 3), -torch.inf))
    # The first block is one that the early queries do not see at all.
    for start, end in [(70, 100), (0, 33), (33, 70)]:
        block = (rig.strided(x) for x in (q, k[start:end], v[start:end]))
        backend.attend_dense(*block, 0.2, keys - queries - start, out, lse)
    expected, expected_lse = oracle.attention(q, k, v, 0.2, keys - queries)
    assert_near(out, expected, TOLERANCE[dtype])
    assert_near(lse, expected_lse, TOLERANCE[dtype])
