"""Runs digits.py, unchanged, on stock JAX and then on millstream, and compares the two."""

import os
import subprocess
import sys
from pathlib import Path


def train(title: str, **settings: str) -> str:
    """Shows the script's progress, and returns its last line."""
    print(f"\n== {title} ==", flush=True)
    command = [sys.executable, "-u", str(Path(__file__).with_name("digits.py"))]
    environment = {**os.environ, "KERAS_BACKEND": "jax", **settings}
    line = ""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            print(line, end="", flush=True)
    if child.returncode:
        sys.exit(f"training on {title} failed")
    return f"{title:12}{line.strip()}"


def main() -> None:
    stock = train("stock JAX", MILLSTREAM_DEVICE="off")
    # With no cache, both times include all compiling.
    ours = train("millstream", MILLSTREAM_CACHE="off")
    print(f"\n{stock}\n{ours}")


if __name__ == "__main__":
    main()
