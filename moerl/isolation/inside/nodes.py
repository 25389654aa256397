"""LeetCode's linked lists and binary trees, with the helpers that LeetCodeDataset's tests call by these names."""

from typing import Any


class ListNode:
    """A node of a singly linked list."""

    def __init__(self, val: Any = 0, next: Any = None) -> None:
        self.val, self.next = val, next


class TreeNode:
    """A node of a binary tree."""

    def __init__(self, val: Any = 0, left: Any = None, right: Any = None) -> None:
        self.val, self.left, self.right = val, left, right


def list_node(values: list[Any] | None) -> ListNode | None:
    """Build a linked list from its values."""
    head = None
    for value in reversed(values or ()):
        head = ListNode(value, head)
    return head


def tree_node(values: list[Any] | None) -> TreeNode | None:
    """Build a tree from its values level by level, with None for a missing child."""
    nodes = [None if value is None else TreeNode(value) for value in values or ()]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left, node.right = next(children, None), next(children, None)
    return nodes[0] if nodes else None


def values_of(node: Any) -> list[Any]:
    """The list from which `list_node` or `tree_node` would build `node`."""
    is_tree, pending, values, seen = hasattr(node, "left"), [node], [], set()
    for current in pending:
        values.append(None if current is None else current.val)
        if current is not None:
            if id(current) in seen:
                raise ValueError("a node is reached twice")
            seen.add(id(current))
            pending += (current.left, current.right) if is_tree else (current.next,)
    while pending and pending[-1] is None:
        del pending[-1], values[-1]
    return values


def is_same_list(first: Any, second: Any) -> bool:
    while first is not None and second is not None and first.val == second.val:
        first, second = first.next, second.next
    return first is None and second is None


def is_same_tree(first: Any, second: Any) -> bool:
    pairs = [(first, second)]
    for one, other in pairs:
        if one is None and other is None:
            continue
        if one is None or other is None or one.val != other.val:
            return False
        pairs += (one.left, other.left), (one.right, other.right)
    return True
