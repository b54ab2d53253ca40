"""Runs a seeded sample of JAX's own tests on millstream, and on stock JAX those that do not pass.

FOLDER holds test files from JAX's repository. The tests are told that the device is a CPU, so they
skip nothing that they would not skip there. Outcomes are appended to files in RESULTS, and a second
run goes on from where the first stopped.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import unittest
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FILES = """lax_numpy lax linalg lax_numpy_reducers lax_control_flow api random_lax
    lax_numpy_operators lax_autodiff lax_vmap lax_numpy_indexing nn random
    lax_scipy_special_functions lax_numpy_einsum fft"""
STOCK = "off"
PASSED, CRASHED = "passed", "crashed or was stopped"


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def outcomes(paths):
    """The last outcome that was noted for each test."""
    return dict(json.loads(line) for path in paths for line in path.read_text().splitlines())


def outcome_of(case):
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    for _, trace in result.errors + result.failures:
        return "failed: " + trace[-1500:]
    return f"skipped: {result.skipped[0][1]}" if result.skipped else PASSED


def work(args, device, name, shard):
    sys.path.insert(0, str(args.folder))
    sys.argv[1:] = []
    import jax
    from absl import flags
    from jax._src import test_util  # noqa: F401 (defines the flag)

    jax.config.update("jax_test_dut", "cpu")
    module = importlib.import_module(f"{name}_test")
    flags.FLAGS.mark_as_parsed()
    assert jax.default_backend() == ("cpu" if device == STOCK else "millstream")
    done, ours = (outcomes(args.results.glob(f"{it}.{name}.*")) for it in (device, args.device))
    with (args.results / f"{device}.{name}.{shard}").open("a", buffering=1) as log:
        for case in cases(unittest.defaultTestLoader.loadTestsFromModule(module)):
            # The parameters that follow the name may hold addresses.
            test = case.id().split(" (")[0]
            place, draw = divmod(zlib.crc32(test.encode()), 997)
            is_drawn = draw < args.fraction * 997 and place % args.shards == int(shard)
            is_wanted = device != STOCK or ours.get(test, PASSED) != PASSED
            if is_drawn and is_wanted and test not in done:
                print(json.dumps([test, CRASHED]), file=log)
                print(json.dumps([test, outcome_of(case)]), file=log)


def supervise(args, device, name, shard):
    """Starts a worker again for as long as it crashes after making some progress."""
    environment = {**os.environ, "MILLSTREAM_DEVICE": device}
    command = [sys.executable, *sys.argv, "--worker", device, name, str(shard)]
    log = args.results / f"{device}.{name}.{shard}"
    log.touch()
    while True:
        before = log.stat().st_size
        worker = subprocess.run(command, env=environment, capture_output=True, text=True)
        if worker.returncode == 0:
            return
        if log.stat().st_size == before:
            sys.exit(f"{name} does not start on {device}:\n{worker.stderr[-2000:]}")


def report(args):
    stock, ours = (outcomes(args.results.glob(f"{device}.*")) for device in (STOCK, args.device))
    passed = sum(outcome == PASSED for outcome in ours.values())
    failed = [test for test in ours if ours[test] != PASSED and stock.get(test, PASSED) == PASSED]
    for test in failed:
        print(test, " ".join(ours[test].split())[-200:])
    print(f"passed {passed} of {passed + len(failed)}, leaving out what stock JAX does not pass")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="cpu", help="a value of MILLSTREAM_DEVICE")
    parser.add_argument("--files", default=FILES, help="names without _test.py, with spaces")
    parser.add_argument("--fraction", type=float, default=0.125)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--shards", type=int, default=1, help="processes for each file")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args, *args.worker)
    args.results.mkdir(parents=True, exist_ok=True)
    parts = [(name, shard) for name in args.files.split() for shard in range(args.shards)]
    with ThreadPoolExecutor(args.jobs) as pool:
        for device in (args.device, STOCK):
            for job in [pool.submit(supervise, args, device, *part) for part in parts]:
                job.result()
    report(args)


if __name__ == "__main__":
    main()
