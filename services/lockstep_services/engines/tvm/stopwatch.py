"""Times the kernels that the Relax virtual machine calls."""

import re
import time
from typing import Any

from lockstep_services.engine_api.adapter import Operator


class Stopwatch:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._began = 0.0

    def lap(self, name: str) -> None:
        """Records a kernel that has just ended."""
        ms = 1000 * (time.perf_counter() - self._began)
        self.operators.append(Operator(name, re.sub(r"(?<=[a-z])(?<!^int)[0-9]+(?=_|$)|^fused_|_$", "", name), ms))
        self._began = time.perf_counter()

    def instrument(self, _function: Any, name: str, is_before: bool, *_: Any) -> int:
        """The virtual machine calls this before and after each of its calls."""
        if not is_before and not name.startswith("vm.builtin."):
            self.lap(name)
        self._began = time.perf_counter()
        return 0
