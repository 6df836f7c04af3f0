"""Finds the decode rows that share a prefix, so that attention reads it once."""

from bisect import bisect_left
from collections import defaultdict

import numpy as np

from ..configs.retention import PAGE_TOKENS
from .prefix import Node

MIN_SHARED_PAGES = 4  # a shorter read costs less than merging its result

Group = tuple[np.ndarray, int]  # (rows, shared tokens)


def find_groups(paths: list[list[Node]], min_saving: int) -> list[Group]:
    """`paths[row]` is the nodes before that row's queries. A group saves (rows - 1) * tokens reads."""

    def split(rows: list[int], depth: int, nesting: int) -> tuple[int, list[Group]]:
        """The best groups among rows that part ways, or not, at page `depth`, and what they save."""
        branches = defaultdict(list)
        for row in rows:
            if len(paths[row]) > depth:
                branches[paths[row][depth]].append(row)
        total, groups = 0, []
        for branch in branches.values():
            if len(branch) > 1:
                shared = _common_depth([paths[row] for row in branch])
                saving = (len(branch) - 1) * shared * PAGE_TOKENS
                # Long documents under one short system prompt do better as several groups.
                deeper_saving, deeper = split(branch, shared, nesting - 1) if nesting else (0, [])
                if saving >= max(min_saving, deeper_saving):
                    deeper_saving, deeper = saving, [(np.array(branch, np.int32), shared * PAGE_TOKENS)]
                total += deeper_saving
                groups += deeper
        return total, groups

    return split(list(range(len(paths))), MIN_SHARED_PAGES - 1, nesting=4)[1]


def _common_depth(paths: list[list[Node]]) -> int:
    first, depth = paths[0], min(map(len, paths))
    for path in paths[1:]:
        if path[depth - 1] is not first[depth - 1]:
            depth = bisect_left(range(depth), True, key=lambda index: path[index] is not first[index])
    return depth
