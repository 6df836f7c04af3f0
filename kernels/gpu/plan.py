"""Divides a step's attention into items of similar cost. It runs on the host before every step.

An item is a few query tokens of one row, or of one group, and one of the equal splits of the keys that they
see. A token that several items serve gets a partial result from each, and an entry in the list of merges.
"""

from typing import NamedTuple

import numpy as np

from ...configs.budget import SHORT_ROW
from ...configs.retention import PAGE_TOKENS
from ..backend import Bucket, Rows

# An item's columns. Its query tokens follow them. TOTAL is the number of items before the padding.
SLOT, COUNT, POSITION, START, STOP, SPLIT, SPLITS, PART, TOTAL, FIELDS = range(10)
# A merge is a token, then (first partial result, how many) for its own keys and for its group's.
MERGE_FIELDS = 5


class Shares(NamedTuple):
    """How one launch likes its work."""

    width: int  # query tokens in an item
    items: int  # enough of them to fill the GPU
    min_keys: int  # in a split
    reach: int  # no query sees more keys


class Readers(NamedTuple):
    """Runs of tokens that read the keys from `start` to `stop` of a slot. All but `tokens` are [readers]."""

    tokens: np.ndarray  # of all readers, one after another
    slot: np.ndarray
    size: np.ndarray  # in tokens
    position: np.ndarray  # of the first token
    start: np.ndarray
    stop: np.ndarray


def divide_step(rows: Rows, narrow: Shares, wide: Shares, share_prefixes: bool) -> dict[str, np.ndarray]:
    """Short rows make `narrow` items. Long rows and groups make `wide` ones."""
    counts, lengths, bucket = rows.counts, rows.lengths, rows.bucket
    firsts = counts.cumsum() - counts
    total = int(counts.sum())
    shared = np.zeros_like(lengths)

    def tokens_of(chosen: np.ndarray) -> np.ndarray:
        return _ranges(firsts[chosen], counts[chosen])

    def own_readers(chosen: np.ndarray) -> Readers:
        count, stop = counts[chosen], lengths[chosen]
        return Readers(tokens_of(chosen), rows.slots[chosen], count, stop - count, shared[chosen], stop)

    wide_readers = own_readers(np.flatnonzero(counts > SHORT_ROW))
    long_tokens = len(wide_readers.tokens)
    if share_prefixes and rows.groups:
        members = np.concatenate([group for group, _ in rows.groups])
        sizes, prefixes = np.array([(len(group), tokens) for group, tokens in rows.groups]).T
        shared[members] = prefixes.repeat(sizes)
        leaders = sizes.cumsum() - sizes
        count = np.add.reduceat(counts[members], leaders)
        # A position past the prefix sees all of it.
        groups = tokens_of(members), rows.slots[members[leaders]], count, prefixes, 0 * prefixes, prefixes
        wide_readers = Readers(*map(np.concatenate, zip(wide_readers, groups, strict=True)))

    merges = np.zeros((total, MERGE_FIELDS), np.int32)
    merges[:, 0] = np.arange(total)
    narrow_readers = own_readers(np.flatnonzero(counts <= SHORT_ROW))
    narrow_items, parts, used = _divide(narrow_readers, narrow, 0, narrow_readers.start > 0)
    merges[narrow_readers.tokens, 1:3] = parts
    wide_items, parts, used = _divide(wide_readers, wide, used, wide_readers.position == wide_readers.stop)
    merges[wide_readers.tokens[:long_tokens], 1:3] = parts[:long_tokens]
    merges[wide_readers.tokens[long_tokens:], 3:] = parts[long_tokens:]
    merges = merges[merges[:, 2] > 0]

    if not bucket:
        # The merge kernel always runs, so that any warm-up step compiles it.
        work = {"narrow": narrow_items, "wide": wide_items, "merges": _pad(merges, max(1, len(merges)))}
        return {name: array for name, array in work.items() if len(array)} | _room_for(used)
    # Splitting adds at most `items` items to a launch.
    tokens = bucket.tokens
    work = {
        "narrow": _pad(narrow_items, _most_pieces(bucket, narrow.width) + narrow.items),
        "merges": _pad(merges, tokens),
    }
    if bucket.is_mixed or (share_prefixes and bucket.rows > 1):
        work["padded_wide"] = _pad(wide_items, bucket.rows + tokens // wide.width + wide.items)
    return work | _room_for(2 * tokens + narrow.items * narrow.width + wide.items * wide.width)


def list_seals(rows: Rows) -> np.ndarray:
    """(slot, tokens up to its end) for each page that the step fills. Never empty, as the merges are not."""
    before = (rows.lengths - rows.counts) // PAGE_TOKENS
    filled = rows.lengths // PAGE_TOKENS - before
    seals = np.stack([rows.slots.repeat(filled), _ranges(before + 1, filled) * PAGE_TOKENS], 1)
    return _pad(seals, _most_pieces(rows.bucket, PAGE_TOKENS) if rows.bucket else max(1, len(seals)))


def _most_pieces(bucket: Bucket, size: int) -> int:
    """How many pieces a bucket's rows can make, if each is cut into pieces of at most `size` tokens."""
    return min(bucket.rows * -(-bucket.width // size), bucket.rows + (bucket.tokens - bucket.rows) // size)


def _room_for(parts: int) -> dict[str, np.ndarray]:
    """Only shapes reach the launches without a wait for the device, so this number travels as one."""
    return {"parts": np.empty((max(parts, 1), 0), np.int32)}


def _divide(
    readers: Readers, shares: Shares, first_part: int, partial: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the items, each token's (first partial result, how many), and the first result left unused.

    `partial` marks the readers whose tokens have other keys too. The rest, unless split, need no merge.
    """
    width = shares.width
    if not len(readers.slot):
        return np.empty((0, FIELDS + width), np.int32), np.empty((0, 2), np.int32), first_part
    pieces = -(-readers.size // width)
    reader = np.arange(len(pieces)).repeat(pieces)
    skipped = _ranges(0, pieces) * width
    count = np.minimum(readers.size[reader] - skipped, width)
    position, start = readers.position[reader] + skipped, readers.start[reader]
    stop = np.minimum(readers.stop[reader], position + count)

    # Rounding down keeps to `shares.items`, and so to whole waves, when the rows are few and long.
    keys = np.minimum(stop - start, shares.reach)
    splits = np.maximum(keys * shares.items // max(int(keys.sum()), shares.min_keys * shares.items), 1)
    parts = splits * (partial[reader] | (splits > 1))
    ends = first_part + (parts * count).cumsum()
    part = np.where(parts, ends - parts * count, -1)

    places = _ranges(0, count)
    piece = np.arange(len(count)).repeat(count)
    items = np.zeros((len(count), FIELDS + width), np.int32)
    items.T[:TOTAL] = readers.slot[reader], count, position, start, stop, 0 * count, splits, part
    items[piece, FIELDS + places] = readers.tokens
    # A GPU starts programs in order, so the costliest go first and the cheapest fill the tail.
    order = np.argsort(-keys // splits, kind="stable")
    items = items[order.repeat(splits[order])]
    items[:, SPLIT], items[:, TOTAL] = _ranges(0, splits[order]), len(items)
    return items, np.stack([part[piece] + places * parts[piece], parts[piece]], 1), int(ends[-1])


def _ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """The ranges of these starts and sizes, one after another."""
    offsets = (starts + sizes - sizes.cumsum()).repeat(sizes)
    return offsets + np.arange(len(offsets))


def _pad(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, array.shape[1]), np.int32)
    padded[: len(array)] = array
    return padded
