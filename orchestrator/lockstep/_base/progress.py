"""Shows progress on standard error: bars on a terminal, and plain lines anywhere else."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from lockstep._base.text import plain, printable

# An update takes what is going on now, and how much of the step is done, if that is known.
Update = Callable[[str, float | None], None]


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self.is_quiet = quiet
        # Steps in several threads may end in any order.
        self._lock = threading.Lock()
        self._console = Console(stderr=True, quiet=quiet, highlight=False)
        self._bars = Bars(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            # The bars are drawn between rounds, since a thread that redraws would take CPU from the timed calls.
            auto_refresh=False,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )

    def say(self, message: str) -> None:
        self._console.print(plain(message), soft_wrap=True)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        if not self._console.is_terminal:
            self.say(title)
            yield lambda _detail, _done: None
            return
        with self._lock:
            task = self._bars.add_task(printable(title), total=None)
            self._bars.start()

        def update(detail: str, done: float | None) -> None:
            text = printable(f"{title}: {detail}" if detail else title)
            self._bars.update(task, description=text, total=None if done is None else 1, completed=done, refresh=True)

        self._bars.refresh()
        try:
            yield update
        finally:
            with self._lock:
                self._bars.remove_task(task)
                if self._bars.tasks:
                    self._bars.refresh()
                else:
                    self._bars.stop()
