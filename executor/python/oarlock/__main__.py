"""The `oarlock` command."""

import os
import signal
import sys
from pathlib import Path

from oarlock import _native


def main() -> int:
    """Runs the command on this process's arguments, and gives its exit status."""
    # Python's own handler would wait for the command to end.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # `oarlock exec` finds the drop-in and the C library there.
    os.environ["OARLOCK_PYTHON_FOLDER"] = str(Path(__file__).resolve().parent)
    return _native.command(["oarlock", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
