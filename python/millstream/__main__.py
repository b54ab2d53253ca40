"""The `millstream` command."""

import signal
import sys

from millstream import _native
from millstream._explain import assemble


def main() -> int:
    # Python's own handler would wait until the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["millstream", *sys.argv[1:]], assemble)


if __name__ == "__main__":
    sys.exit(main())
