"""Defines the values that the importer holds in a form of its own, until an operator needs a tensor."""

import abc
from collections.abc import Sequence
from typing import Any


class Deferred(abc.ABC):
    # TVM's importer looks at the type of each result, under one of these names.
    ty = struct_info = None

    @abc.abstractmethod
    def tensor(self, builder: Any, sized_inputs: Sequence[Any]) -> Any: ...
