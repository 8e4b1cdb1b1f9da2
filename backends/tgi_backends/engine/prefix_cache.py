"""Which slots hold the keys and values of which token prefixes: a radix tree with least-recently-used eviction."""

from collections.abc import Hashable, Iterator


class Node:
    """A run of tokens that follows its parent's."""

    __slots__ = ("children", "parent", "slots", "tokens", "users")

    def __init__(self, parent: "Node | None", tokens: list[Hashable], slots: list[int], users: int = 0) -> None:
        self.parent = parent
        self.tokens = tokens
        self.slots = slots
        self.users = users
        self.children: dict[Hashable, Node] = {}


class PrefixCache:
    """A sequence holds one node, and with it the path from the root. What nobody holds can be evicted."""

    def __init__(self) -> None:
        self.root = Node(None, [], [])
        self.size = 0
        self.idle_size = 0
        # Oldest first. A path is let go from its end, so a node always comes before its parent.
        self._idle: dict[Node, None] = {}

    def follow(self, node: Node, keys: list[Hashable]) -> tuple[Node, list[int]]:
        """Move a hold from `node` along as many of `keys` as are cached. Also gives their slots."""
        slots: list[int] = []
        while len(slots) < len(keys) and (child := node.children.get(keys[len(slots)])):
            common = _common_length(child.tokens, keys[len(slots) : len(slots) + len(child.tokens)])
            node = child if common == len(child.tokens) else self._split(child, common)
            if not node.users:
                self._idle.pop(node, None)
                self.idle_size -= common
            node.users += 1
            slots += node.slots
        return node, slots

    def extend(self, node: Node, keys: list[Hashable], slots: list[int]) -> tuple[Node, list[int]]:
        """Hand over the `slots` of the `keys` that follow `node`. Gives back those whose keys were cached already."""
        node, known = self.follow(node, keys)
        if len(known) < len(keys):
            parent, node = node, Node(node, keys[len(known) :], slots[len(known) :], users=1)
            parent.children[node.tokens[0]] = node
            self.size += len(node.slots)
        return node, slots[: len(known)]

    def let_go(self, node: Node) -> None:
        for held in _path_from(node):
            held.users -= 1
            if not held.users:
                self._idle[held] = None
                self.idle_size += len(held.slots)

    def hide(self, keys: list[Hashable]) -> None:
        """Give the last of `keys` a name that nothing matches. It and all that follows it are evicted in time."""
        parent, slots = self.follow(self.root, keys[:-1])
        if len(slots) == len(keys) - 1 and (node := parent.children.pop(keys[-1], None)):
            node.tokens[0] = object()
            parent.children[node.tokens[0]] = node
        self.let_go(parent)

    def evict(self, count: int) -> list[int]:
        """Take `count` idle slots, from the ends of the oldest prefixes."""
        freed: list[int] = []
        while len(freed) < count:
            node = next(iter(self._idle))
            kept = max(len(node.slots) - (count - len(freed)), 0)
            if not kept and node.parent:
                del self._idle[node], node.parent.children[node.tokens[0]]
            freed += node.slots[kept:]
            del node.slots[kept:], node.tokens[kept:]
        self.size -= count
        self.idle_size -= count
        return freed

    def _split(self, node: Node, length: int) -> Node:
        """Give the first `length` tokens of `node` to a new parent, and return that."""
        assert node.parent
        upper = Node(node.parent, node.tokens[:length], node.slots[:length], node.users)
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
