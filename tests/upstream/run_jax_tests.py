"""Runs JAX's own tests on millstream, and on stock JAX those that do not pass.

FOLDER holds test files from JAX's repository. A second run goes on from what RESULTS holds.
"""

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from sampled_run import STOCK, Suite, main

# These start servers, which listen on every interface, or need a cluster.
LEFT_OUT = "colocated_python|distributed.*|multiprocess_gpu|profiler.*"


def files(folder: Path) -> dict[str, float]:
    return {
        path.stem: 1
        for path in sorted(folder.glob("*_test.py"))
        if not re.fullmatch(f"({LEFT_OUT})_test", path.stem)
    }


def prepare(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    importlib.import_module("jax._src.test_util")


def load(folder: Path, file: str) -> ModuleType:
    import jax
    from absl import flags

    module = importlib.import_module(file)
    flags.FLAGS.mark_as_parsed()
    is_stock = os.environ["MILLSTREAM_DEVICE"] == STOCK
    assert str(jax.devices()[0]).startswith("millstream") != is_stock
    return module


if __name__ == "__main__":
    main(__doc__, {"jax": Suite(files, prepare, load)})
