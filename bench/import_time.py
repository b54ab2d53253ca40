"""Times all that millstream adds to importing each framework, and fails at 50 ms.

The import itself varies by more than that, so each child does it first, with millstream held back.
"""

import subprocess
import sys

LIMIT_MS = 50
CHILD = """
import sys, time
sys.meta_path[:] = [each for each in sys.meta_path if each.__module__ != "_millstream_hook"]
del sys.modules["_millstream_hook"]
import {framework}
assert "millstream" not in sys.modules
start = time.perf_counter()
import _millstream_hook
{joining}
print(1e3 * (time.perf_counter() - start))
"""
JOINING = {
    "jax": "from millstream.jax_plugin import initialize; initialize()",
    "tensorflow": "from millstream.tensorflow_plugin import attach; attach(tensorflow)",
}


def added_ms(framework: str) -> float:
    command = [sys.executable, "-c", CHILD.format(framework=framework, joining=JOINING[framework])]
    return min(float(subprocess.check_output(command)) for _ in range(3))


if __name__ == "__main__":
    times = {framework: added_ms(framework) for framework in JOINING}
    print(", ".join(f"{framework} {ms:.1f} ms" for framework, ms in times.items()))
    sys.exit(max(times.values()) >= LIMIT_MS)
