"""Starts the `lockstep` command. It imports little, so that Ctrl-C is handled from the first moment."""

import os
import signal
import sys


def main() -> None:
    if sys.platform == "win32":
        from lockstep import _WINDOWS

        print(f"lockstep: {_WINDOWS}", file=sys.stderr)
        sys.exit(2)
    # There is nothing to tidy up yet, so the signal may simply end the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    from lockstep._cli.process import run_command

    sys.exit(run_command())


if __name__ == "__main__":
    main()
