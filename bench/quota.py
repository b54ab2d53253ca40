"""Runs Python with these arguments, throttled as a container's CPU quota would do it. Linux only.

    quota.py CORES ARGUMENT...

It needs no privileges: once the child has used its share of a period, it is stopped until the next.
The child cannot see this quota, so it starts a thread for every core, which is the harder case.
"""

import signal
import subprocess
import sys
import time

PERIOD = 0.1


def run(cores: float, arguments: list[str]) -> int:
    child = subprocess.Popen([sys.executable, *arguments])
    clock = (~child.pid << 3) | 2  # What clock_getcpuclockid gives.
    allowed, end = 0.0, time.monotonic()
    while child.poll() is None:
        used = time.clock_gettime(clock)
        if time.monotonic() >= end:
            allowed, end = min(allowed, used) + cores * PERIOD, end + PERIOD
        elif used >= allowed:
            child.send_signal(signal.SIGSTOP)
            time.sleep(max(0, end - time.monotonic()))
            child.send_signal(signal.SIGCONT)
        else:
            time.sleep(PERIOD / 50)
    return child.returncode


if __name__ == "__main__":
    sys.exit(run(float(sys.argv[1]), sys.argv[2:]))
