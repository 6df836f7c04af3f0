"""The prefix index: a trie with one node a page, keyed by the page's exact tokens."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ..configs.retention import PAGE_TOKENS, Retention

DEVICE, HOST = 0, 1
ABSENT = -1


class Node:
    """A page's worth of tokens, or fewer in a leaf. Any of its pages may be absent."""

    __slots__ = ("children", "key", "keys", "pages", "parent", "pins")

    def __init__(self, parent: "Node | None", key: bytes, lanes: int) -> None:
        self.parent, self.key = parent, key
        self.children: dict[bytes, Node] = {}
        self.keys: list[bytes] = []  # of the children, sorted, so that the closest is found by bisection
        self.pages = ([ABSENT] * lanes, [ABSENT] * lanes)  # by tier, then lane
        self.pins = 0  # sequences that will add children

    def child(self, key: bytes) -> "Node":
        if (child := self.children.get(key)) is None:
            child = self.children[key] = Node(self, key, len(self.pages[DEVICE]))
            insort(self.keys, key)
        return child

    def closest_child(self, key: bytes, excluded: Container["Node"] = ()) -> tuple[int, "Node"]:
        """The most tokens that a child has in common with `key`, and that child."""
        place = bisect_left(self.keys, key)
        overlaps: list[tuple[int, Node]] = [(0, self)]
        for side in (range(place - 1, -1, -1), range(place, len(self.keys))):
            children = (self.children[self.keys[at]] for at in side)
            if nearest := next((child for child in children if child not in excluded), None):
                overlaps.append((_common_tokens(key, nearest.key), nearest))
        return max(overlaps, key=lambda overlap: overlap[0])

    def detach(self) -> None:
        if parent := self.parent:
            del parent.children[self.key], parent.keys[bisect_left(parent.keys, self.key)]
            self.parent = None

    def prune(self) -> None:
        """Removes this node and its ancestors, as far as nothing needs them."""
        node = self
        while node.parent and not (node.children or node.pins) and max(map(max, node.pages)) == ABSENT:
            node, leaf = node.parent, node
            leaf.detach()

    def subtree(self) -> Iterator["Node"]:
        stack: list[Node] = [self]
        while stack:
            stack.extend((node := stack.pop()).children.values())
            yield node


class Hit(NamedTuple):
    nodes: list[Node]  # the last matches only in part, if `tokens` ends inside a page
    tokens: int


def page_key(tokens: array, index: int, end: int) -> bytes:
    return tokens[index * PAGE_TOKENS : min(end, (index + 1) * PAGE_TOKENS)].tobytes()


class PrefixIndex:
    def __init__(self, lanes: Sequence[Retention]) -> None:
        self.lanes = lanes
        self.tenants = Node(None, b"", len(lanes))  # below it a node for each tenant, then one for each salt
        self.unwritten: set[Node] = set()  # published in the step being built: to be shared, not yet copied

    def root(self, owner: tuple[str, str]) -> Node:
        tenant, salt = owner
        return self.tenants.child(_name_key(tenant)).child(_name_key(salt))

    def detach_tenant(self, tenant: str) -> Node:
        root = self.tenants.child(_name_key(tenant))
        root.detach()
        return root

    def match(self, owner: tuple[str, str], tokens: array, limit: int, whole_pages: bool, use_host: bool = True) -> Hit:
        """The longest prefix, of at most `limit` tokens, for which every lane has the pages that it needs."""
        nodes: list[Node] = []
        best, last_gap = 0, [-1] * len(self.lanes)
        for index, (node, end) in enumerate(self._walk(owner, tokens, limit)):
            if whole_pages and end % PAGE_TOKENS:
                break
            nodes.append(node)
            on_device, on_host = node.pages
            if ABSENT in on_device:
                for lane, rule in enumerate(self.lanes):
                    if on_device[lane] == ABSENT and (on_host[lane] == ABSENT or not use_host):
                        if index not in rule.dropped_pages(limit):
                            return Hit(nodes[: -(-best // PAGE_TOKENS)], best)
                        last_gap[lane] = index
            # A gap is harmless once the window has moved past it.
            if max(last_gap) < 0 or all(
                gap < rule.dropped_pages(end).stop for gap, rule in zip(last_gap, self.lanes, strict=True)
            ):
                best = end
        return Hit(nodes[: -(-best // PAGE_TOKENS)], best)

    def gain_by_waiting(self, hit: Hit, tokens: array, limit: int) -> int:
        """The further tokens that a hit of a page or more could copy, once the step being built has run."""
        whole, part = divmod(hit.tokens, PAGE_TOKENS)
        if not (whole and self.unwritten):
            return 0
        common, closest = hit.nodes[whole - 1].closest_child(page_key(tokens, whole, limit))
        return common - part if closest in self.unwritten else 0

    def _walk(self, owner: tuple[str, str], tokens: array, limit: int) -> Iterator[tuple[Node, int]]:
        """Each node on the tokens' path, with the number of tokens matched so far."""
        tenant = self.tenants.children.get(_name_key(owner[0]))
        if (node := tenant and tenant.children.get(_name_key(owner[1]))) is None:
            return
        index = 0
        while (index + 1) * PAGE_TOKENS <= limit and (child := node.children.get(page_key(tokens, index, limit))):
            node, index = child, index + 1
            yield node, index * PAGE_TOKENS
        common, closest = node.closest_child(page_key(tokens, index, limit), self.unwritten)
        if common:
            yield closest, index * PAGE_TOKENS + common


def _name_key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _common_tokens(left: bytes, right: bytes) -> int:
    pairs = list(zip(array("i", left), array("i", right), strict=False))
    return next((place for place, (one, other) in enumerate(pairs) if one != other), len(pairs))
