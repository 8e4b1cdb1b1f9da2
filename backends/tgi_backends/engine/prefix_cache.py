"""Which slots hold the keys and values of which token prefixes: a radix tree with least-recently-used eviction."""

from collections.abc import Hashable, Iterator


class Node:
    """A run of tokens that follows its parent's."""

    __slots__ = ("children", "parent", "ref_count", "slots", "tokens")

    def __init__(self, parent: "Node | None", tokens: list[Hashable], slots: list[int], ref_count: int = 0) -> None:
        self.parent = parent
        self.tokens = tokens
        self.slots = slots
        self.ref_count = ref_count
        self.children: dict[Hashable, Node] = {}


class PrefixCache:
    """A sequence holds a reference to each node from the root to its own. Nodes with none can be evicted."""

    def __init__(self) -> None:
        self.root = Node(None, [], [])
        self.size = 0
        self.evictable_size = 0
        # Least recently used first. A path is released from its end, so a node always comes before its parent.
        self._evictable: dict[Node, None] = {}

    def match(self, node: Node, keys: list[Hashable]) -> tuple[Node, list[int]]:
        """Take references along as many of the `keys` after `node` as are cached. Gives the last node and the slots."""
        slots: list[int] = []
        while len(slots) < len(keys) and (child := node.children.get(keys[len(slots)])):
            common = _common_length(child.tokens, keys[len(slots) : len(slots) + len(child.tokens)])
            node = child if common == len(child.tokens) else self._split(child, common)
            if not node.ref_count:
                self._evictable.pop(node, None)
                self.evictable_size -= common
            node.ref_count += 1
            slots += node.slots
        return node, slots

    def insert(self, node: Node, keys: list[Hashable], slots: list[int]) -> tuple[Node, list[int]]:
        """Cache the `keys` after `node` in `slots`. Gives the last node, and its own slots for keys that it had."""
        node, known = self.match(node, keys)
        if len(known) < len(keys):
            parent, node = node, Node(node, keys[len(known) :], slots[len(known) :], ref_count=1)
            parent.children[node.tokens[0]] = node
            self.size += len(node.slots)
        return node, known

    def release(self, node: Node) -> None:
        for held in _path_from(node):
            held.ref_count -= 1
            if not held.ref_count:
                self._evictable[held] = None
                self.evictable_size += len(held.slots)

    def invalidate(self, keys: list[Hashable]) -> None:
        """Replace the last of `keys` with one that nothing matches. It and all that follows it are evicted in time."""
        parent, slots = self.match(self.root, keys[:-1])
        if len(slots) == len(keys) - 1 and (node := parent.children.pop(keys[-1], None)):
            node.tokens[0] = object()
            parent.children[node.tokens[0]] = node
        self.release(parent)

    def evict(self, count: int) -> list[int]:
        """Take `count` evictable slots, from the ends of the oldest prefixes."""
        freed: list[int] = []
        while len(freed) < count:
            node = next(iter(self._evictable))
            kept = max(len(node.slots) - (count - len(freed)), 0)
            if not kept and node.parent:
                del self._evictable[node], node.parent.children[node.tokens[0]]
            freed += node.slots[kept:]
            del node.slots[kept:], node.tokens[kept:]
        self.size -= count
        self.evictable_size -= count
        return freed

    def _split(self, node: Node, length: int) -> Node:
        """Give the first `length` tokens of `node` to a new parent, and return that."""
        assert node.parent
        upper = Node(node.parent, node.tokens[:length], node.slots[:length], node.ref_count)
        node.parent.children[upper.tokens[0]] = upper
        del node.tokens[:length], node.slots[:length]
        node.parent, upper.children[node.tokens[0]] = upper, node
        return upper


def _path_from(node: Node) -> Iterator[Node]:
    while node.parent:
        yield node
        node = node.parent


def _common_length(first: list[Hashable], second: list[Hashable]) -> int:
    if first == second:
        return len(first)
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)
