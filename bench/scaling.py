"""Times a Keras model's data-parallel step in one process and in several, each with one core.

Each process has a whole batch of its own, so perfect scaling leaves a step's time unchanged. Runs
millstream and stock JAX in turn, and needs Open MPI.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import time
from typing import Any


def work(model: str, seconds: float) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    rank, count = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    import jax

    jax.distributed.initialize(num_processes=count, process_id=rank)
    import keras
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all
    from models import MODELS

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    load = MODELS[model](False)
    load.model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step_times(steps: int) -> list[float]:
        ends: list[float] = []

        def note(_: int, logs: Any) -> None:
            float(logs["loss"])
            ends.append(time.perf_counter())

        x, y = (np.concatenate([part] * steps) for part in (load.x, load.y))
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        load.model.fit(x, y, len(load.x), shuffle=False, verbose=0, callbacks=[callback])
        return list(np.diff(ends))

    steps = broadcast_one_to_all(np.int32(5 + seconds / min(step_times(3))))
    times = step_times(int(steps))
    if rank == 0:
        print(count * len(load.x) / statistics.median(times))


def throughput(device: str, processes: int) -> float:
    """Examples a second, of all the processes together."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"MILLSTREAM_DEVICE": device}
    settings |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command = [*launcher, "-n", str(processes), sys.executable, *sys.argv, "--worker"]
    job = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if job.returncode:
        sys.exit(job.stderr)
    return float(job.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="convnet")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="to time each run for")
    parser.add_argument("--devices", nargs="+", default=["cpu", "off"], help="MILLSTREAM_DEVICE")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.model, args.seconds)
    for device in args.devices:
        one, several = throughput(device, 1), throughput(device, args.processes)
        name, share = (
            "stock JAX" if device == "off" else "millstream",
            several / one / args.processes,
        )
        print(
            f"{name}: {one:.0f} examples/s alone, {several:.0f} together, {share:.0%}", flush=True
        )


if __name__ == "__main__":
    main()
