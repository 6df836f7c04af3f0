"""Cuts a step's attention into pieces: some queries, and a range of their keys."""

from collections.abc import Sequence

import numpy as np

from ...configs.budget import SHORT_ROW
from ..backend import Rows

# A piece: where its queries start in `queries`, how many they are, its slot, its first key and the end of its keys.
FIRST, COUNT, SLOT, START, STOP, PIECE_FIELDS = range(6)
PIECE_ROWS = 384  # queries times the heads that share a KV head
SPLIT_KEYS = 512
MAX_SPLITS = 8


def plan_pieces(rows: Rows, group_heads: int, use_groups: bool) -> dict[str, np.ndarray]:
    """A piece that sees only some of its queries' keys gives each a part, and the parts are merged.

    `queries` lists the token of each part, then every token. `order` lists the parts by token, from `starts`.
    """
    most = max(1, PIECE_ROWS // group_heads)
    slots, counts = rows.slots.tolist(), rows.counts.tolist()
    firsts = (rows.counts.cumsum() - rows.counts).tolist()
    part_tokens: list[int] = []
    partial, whole, shared = [], [], {}

    def split(tokens: Sequence[int], slot: int, start: int, end: int) -> None:
        size = SPLIT_KEYS * -(-(end - start) // (SPLIT_KEYS * MAX_SPLITS))
        for key in range(start, end, size):
            for first in range(0, len(tokens), most):
                cut = tokens[first : first + most]
                partial.append((len(part_tokens), len(cut), slot, key, min(key + size, end)))
                part_tokens.extend(cut)

    for members, length in rows.groups if use_groups else ():
        group = dict.fromkeys(members.tolist(), length)
        split([firsts[row] + i for row in group for i in range(counts[row])], slots[members[0]], 0, length)
        shared |= group
    for row, (first, count, slot, length) in enumerate(zip(firsts, counts, slots, rows.lengths.tolist(), strict=True)):
        if row in shared or (length > SPLIT_KEYS and count <= max(most, SHORT_ROW)):
            split(range(first, first + count), slot, shared.get(row, 0), length)
        else:  # the last queries see the most keys, and should not be left for last
            whole += [(first + i, min(most, count - i), slot, 0, length) for i in range(0, count, most)[::-1]]

    tokens, parts, piece_count = sum(counts), len(part_tokens), len(partial) + len(whole)
    if rows.bucket:
        tokens = rows.bucket.tokens
        parts = 2 * MAX_SPLITS * tokens
        piece_count = 2 * MAX_SPLITS * rows.bucket.rows * -(-rows.bucket.width // most)
    listed = partial + [(parts + first, *rest) for first, *rest in whole]
    pieces = np.zeros((piece_count, PIECE_FIELDS), np.int32)
    pieces[: len(listed)] = listed
    queries = np.arange(-parts, tokens, dtype=np.int32)
    queries[:parts] = part_tokens + [tokens] * (parts - len(part_tokens))
    plan = {"pieces": pieces, "queries": queries}
    if parts:
        plan["order"] = order = queries[:parts].argsort(kind="stable").astype(np.int32)
        plan["starts"] = queries[order].searchsorted(np.arange(tokens + 1)).astype(np.int32)
    return plan
