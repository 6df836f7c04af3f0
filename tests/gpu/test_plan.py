"""The plan, at an H100's sizes, which the interpreter never reaches."""

from collections import defaultdict

import numpy as np
import pytest
from octavo.configs.budget import SHORT_ROW
from octavo.configs.retention import PAGE_TOKENS, UNBOUNDED
from octavo.kernels.backend import Bucket, Rows
from octavo.kernels.gpu import plan

WIDE = plan.Shares(width=32, items=33, min_keys=1024, reach=UNBOUNDED)


def narrow(width):
    return plan.Shares(width, items=132, min_keys=128, reach=UNBOUNDED)


def rows_of(counts, lengths, groups=(), bucket=None):
    return Rows(*(np.array(x, np.int32) for x in (np.arange(len(counts)), counts, lengths)), groups, bucket)


def random_rows(rng, bucket):
    size = rng.integers(1, (bucket.rows if bucket else 40) + 1)
    counts = rng.integers(1, (bucket.width if bucket else SHORT_ROW) + 1, size)
    short = rng.permutation(size)
    if not bucket:
        counts = np.concatenate([counts, rng.integers(9, 300, rng.integers(4))])
    elif bucket.is_mixed:  # full, with rows of like or unlike sizes
        counts = np.sort(1 + rng.multinomial(bucket.tokens - size, rng.dirichlet([rng.choice([0.05, 5])] * size)))
        size = np.count_nonzero(counts <= SHORT_ROW)
        short = rng.permutation(size)
    before = (2 ** rng.uniform(0, 17, len(counts))).astype(int) - 1
    groups = []
    for members in np.split(short, np.sort(rng.integers(size + 1, size=rng.integers(max(1, size))))):
        if len(members) > 1 and rng.random() < 0.7:
            groups.append((members, int(2 ** rng.uniform(0, 10)) * PAGE_TOKENS))
            before[members] += groups[-1][1]
    return rows_of(counts, before + counts, groups, bucket)


BUCKETS = [Bucket(2, 1), Bucket(256, 1), Bucket(16, SHORT_ROW), Bucket(16, 16), Bucket(8, 512), Bucket(256, 512)]


@pytest.mark.parametrize("bucket", [None, *BUCKETS], ids=str)
def test_every_token_reads_each_of_its_keys_once_and_is_merged_from_its_own_parts(bucket):
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(40):
        rows = random_rows(rng, bucket)
        work = plan.divide_step(rows, narrow(bucket.width if bucket and not bucket.is_mixed else 4), WIDE, True)
        work["seals"] = plan.list_seals(rows)
        shapes.add(str({name: array.shape for name, array in work.items()}))
        reads, parts = defaultdict(lambda: defaultdict(list)), defaultdict(list)
        for items in (work[name] for name in ("narrow", "wide", "padded_wide") if name in work):
            for item in items[: items[0, plan.TOTAL]].tolist():
                _, count, position, start, stop, split, splits, part = item[: plan.TOTAL]
                for place, token in enumerate(item[plan.FIELDS :][:count]):
                    reads[token][start, min(stop, position + place + 1), splits].append(split)
                    parts[token].append(part + place * splits + split if part >= 0 else None)
        merges = {
            token: [*range(own, own + owned), *range(shared, shared + sharing)]
            for token, own, owned, shared, sharing in work["merges"].tolist()
            if owned
        }
        ends = [
            end
            for count, length in zip(rows.counts, rows.lengths, strict=True)
            for end in range(length - count + 1, length + 1)
        ]
        for token, end in enumerate(ends):
            ranges = sorted(reads[token])
            assert [start for start, *_ in ranges] + [end] == [0] + [stop for _, stop, _ in ranges]
            assert all(sorted(reads[token][key]) == list(range(key[2])) for key in ranges)
            assert sorted(parts[token]) == sorted(merges.get(token, [None]))
        used = [part for token_parts in merges.values() for part in token_parts]
        assert len(set(used)) == len(used) and max(used, default=0) < len(work["parts"])
    assert not bucket or len(shapes) == 1


@pytest.mark.parametrize("lengths", [[131072], [131072] + [4096] * 31, [32768] * 8, [8192] * 64], ids=len)
def test_long_contexts_fill_the_gpu_with_even_items(lengths):
    items = plan.divide_step(rows_of([1] * len(lengths), lengths), narrow(1), WIDE, True)["narrow"]
    keys = items[:, plan.STOP] // items[:, plan.SPLITS]
    assert 120 <= len(items) <= 132
    assert keys.max() <= 1.1 * sum(lengths) / len(items)
    assert (np.diff(keys) <= 0).all(), "the costliest go first"


def test_a_short_question_on_a_long_context_is_split_and_a_fresh_prompt_is_not():
    question, prompt = (plan.divide_step(rows_of([count], [32768]), narrow(4), WIDE, True) for count in (20, 32768))
    assert len(question["wide"]) == 32
    assert (prompt["wide"][:, plan.PART] == -1).all()
