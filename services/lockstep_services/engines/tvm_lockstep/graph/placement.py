"""Chooses where each kernel writes, so that later joins and reshapes find the elements in place."""

from lockstep_services.engines.tvm_lockstep.graph.fusion import Users
from lockstep_services.engines.tvm_lockstep.graph.nodes import JOINS, Node, moved
from lockstep_services.engines.tvm_lockstep.graph.views import Span, Storage, View, inverse

# An integer product reads whole words of four bytes, and so a little past the last one.
_SPARE_CODES = 3


def fresh(node: Node) -> View:
    shape = (node.size + _SPARE_CODES,) if node.dtype in ("uint8", "int16") else node.shape
    return View.row_major(Storage(shape, node.dtype), node.shape)


def parts(join: Node, whole: View) -> list[View]:
    """Returns the place of each input in the result of a concatenation or a padding."""
    if join.op == "pad":
        for axis, (start, size) in enumerate(zip(join.attribute[0], join.inputs[0].shape, strict=True)):
            whole = whole.sliced(axis, Span(start, size))
        return [whole]
    found, start = [], 0
    for part in join.inputs:
        found.append(whole.sliced(join.attribute, Span(start, part.shape[join.attribute])))
        start += part.shape[join.attribute]
    return found


def borders(pad: Node, whole: View) -> list[View]:
    found = []
    for axis, (start, size) in enumerate(zip(pad.attribute[0], pad.inputs[0].shape, strict=True)):
        sides = (Span(0, start), Span(start + size, pad.shape[axis] - start - size))
        found += [whole.sliced(axis, side) for side in sides if side.count]
        whole = whole.sliced(axis, Span(start, size))
    return found


class Placement:
    def __init__(self, users: Users) -> None:
        self._users = users
        self._joined: dict[Node, View] = {}

    def joined(self, join: Node) -> View:
        if join not in self._joined:
            self._joined[join] = self.result(join)
        return self._joined[join]

    def result(self, node: Node) -> View:
        """Returns the place for a kernel's result, whose last axis is the innermost."""
        chain, view = self._chain(node), fresh(node)
        natural: View | None = view
        for move in chain[1:]:
            natural = natural and moved(move, natural)
        for length in range(len(chain), 0, -1):
            is_wanted = any(user.op in JOINS or user.op == "opaque" for user in self._users[chain[length - 1]])
            found = self._pulled_back(chain[:length]) if is_wanted or not natural else None
            if found and (found.step(range(len(node.shape))) in (0, 1)):
                return found
        return view

    def copy_for(self, reshape: Node) -> View:
        """Returns a place for a copy of a reshape's input, in which the reshape and the moves after it are free."""
        chain = [reshape.inputs[0], *self._chain(reshape)]
        return next(filter(None, (self._pulled_back(chain[:length]) for length in range(len(chain), 1, -1))), None) or (
            fresh(chain[0])
        )

    def _chain(self, node: Node) -> list[Node]:
        chain = [node]
        while len(users := self._users[chain[-1]]) == 1 and users[0].op in ("permute", "reshape"):
            chain += users
        return chain

    def _pulled_back(self, chain: list[Node]) -> View | None:
        """Returns the view on a chain's first node that puts its last node in the place which that would choose."""
        last = chain[-1]
        # The latest join is the one that holds the others, if any does.
        join = next((user for user in reversed(self._users[last]) if user.op in JOINS), None)
        view: View | None = parts(join, self.joined(join))[join.inputs.index(last)] if join else fresh(last)
        for move in reversed(chain[1:]):
            if view:
                is_permute = move.op == "permute"
                view = view.permuted(inverse(move.attribute)) if is_permute else view.reshaped(move.inputs[0].shape)
        return view
