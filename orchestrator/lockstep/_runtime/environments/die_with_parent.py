"""`python die_with_parent.py COMMAND...` runs a command that is killed when its parent dies.

An installer that outlived a killed run would write into the folder that the next run is building.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.execv(sys.argv[1], sys.argv[1:])
