import pytest
import torch
from backends.harness import GQA, TOLERANCE, WILD_PAGE, Pool, assert_near, shape_of
from octavo.configs.retention import PAGE_TOKENS, pages_for
from octavo.kernels.backend import Bucket, ExactParts, Region
from support import oracle


class FourBitPool(Pool):
    """A tail page turns to NaN as soon as a step starts past it."""

    def __init__(self, rig, shape, lengths, dtype=torch.float32, shared=()):
        super().__init__(rig, shape, lengths, dtype, "int4", shared)
        for k in self.k:  # keys share an offset, which is what the page's mean is for
            k[..., -1] += 4
        for (first, *others), _ in shared:
            self.first_table[others] = self.first_table[first].clone()

    def _open(self, layout, arena):
        self.tails, firsts = (
            self.rig.put(torch.full((count, size), 0xFF, dtype=torch.uint8))
            for count, size in [(self.pages.numel(), layout.tails.page_bytes), (len(self.pages), layout.page_bytes)]
        )
        self.tail_table = torch.full_like(self.table, WILD_PAGE)
        self.first_table = torch.full_like(self.table, WILD_PAGE)
        self.first_table[:, 0] = self.rig.put(torch.randperm(len(self.pages)))
        self.tail_pages = torch.randperm(self.pages.numel()).int().view(self.pages.shape)
        exact = ExactParts(
            Region(layout.tails.layers[1], self.tails, self.tail_table),
            Region(layout.first_tokens[1], firsts, self.first_table),
        )
        return self.backend.open_cache(self.layer, arena, self.table, exact)

    def write(self, counts, groups=(), bucket=None):
        for slot, count in counts.items():
            first, end = self.written[slot] // PAGE_TOKENS, pages_for(self.written[slot] + count)
            self.tails[self.tail_pages[slot, :first]] = 0xFF
            self.tail_table[slot] = WILD_PAGE
            self.tail_table[slot, first:end] = self.rig.put(self.tail_pages[slot, first:end])
        return super().write(counts, groups, bucket)

    def _check(self, slot, turned, actual):
        end = self.written[slot]
        q, k = (oracle.rope(x[slot][:end], adjacent=False) for x in (self.q, self.k))
        expected = oracle.four_bit_attention(
            q[-len(actual) :], k, self.v[slot][:end], self.scale, end - len(actual), *self.shape.retention, self.dtype
        )
        # In 16 bits, a value that is rounded the other way can move to the next level.
        assert_near(actual, expected, TOLERANCE[self.dtype] if self.dtype == torch.float32 else 0.04)


@pytest.mark.parametrize("shape", [GQA, shape_of(9, 3, 64), shape_of(2, 2, 16), shape_of(3, 1, 80)], ids=str)
def test_queries_read_their_own_page_and_token_zero_exactly(rig, shape):
    pool = FourBitPool(rig, shape, [34, 70, 110])
    pool.step({2: 3, 0: 31, 1: 61})
    pool.step({0: 1, 1: 5, 2: 100})
    pool.step({0: 1, 1: 1, 2: 7})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(rig, dtype):
    pool = FourBitPool(rig, shape_of(4, 2, 64), [80], dtype)
    pool.step({0: 79})
    pool.step({0: 1})


def test_pages_do_not_depend_on_chunking(rig):
    arenas = []
    for chunks in ([100], [1, 30, 2, 31, 8, 28]):
        torch.manual_seed(1)
        pool = FourBitPool(rig, GQA, [100])
        for count in chunks:
            pool.step({0: count})
        arenas.append(pool.bytes)
    assert torch.equal(*arenas)


@pytest.mark.parametrize(("sink", "recent"), [(0, 4), (0, 40), (4, 45)])
def test_windows_and_sinks(rig, sink, recent):
    pool = FourBitPool(rig, shape_of(2, 1, 16, sink=sink, recent=recent), [200, 40])
    pool.step({1: 33, 0: 127})
    pool.step({1: 1, 0: 60})
    pool.step({1: 1, 0: 8})


def test_groups_in_a_padded_step(rig):
    pool = FourBitPool(rig, GQA, [100] * 4, shared=[([0, 1, 3], 64)])
    pool.write({1: 30, 2: 31, 0: 70})
    pool.step({0: 1, 1: 4, 2: 2, 3: 1}, groups=[([0, 1, 3], 64)], bucket=Bucket(5, 4))


def test_a_long_row_whose_drafts_cross_a_page(rig):
    pool = FourBitPool(rig, shape_of(2, 1, 16), [1030])
    pool.write({0: 1020})
    pool.step({0: 8})
    pool.step({0: 1})


def test_a_page_sealed_with_rejected_drafts_is_sealed_again(rig):
    pool = FourBitPool(rig, GQA, [40])
    pool.write({0: 29})
    real = pool.k[0].clone(), pool.v[0].clone()
    pool.k[0][30:], pool.v[0][30:] = torch.nan, torch.nan
    pool.write({0: 6})
    pool.k[0], pool.v[0] = real
    pool.written[0] = 30
    pool.step({0: 2})
    pool.step({0: 1})


def test_a_page_of_zeros_reads_as_zeros(rig):
    pool = FourBitPool(rig, GQA, [40])
    pool.k[0][:32] = pool.v[0][:32] = 0
    pool.step({0: 40})
