"""Keeps local services from one test to the next, since importing an engine takes longer than most tests."""

from lockstep._runtime.keeper import Keeper


class PinnedAndLocal(Keeper):
    """Leaves containers and other releases to their tests, which look at how they start and end."""

    launchers = property(lambda _: {}, lambda *_: None)

    def keeps(self, launcher, backend):
        return launcher.name == "local" and backend.is_pinned and not backend.gpu
