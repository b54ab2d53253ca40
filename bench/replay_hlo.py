"""Checks TensorFlow's programs on a device where TensorFlow itself is not installed.

`save` writes each model's training step as HLO, with a description of its arguments. `replay` runs
those on the device and on the CPU, and exits 1 if the loss or the changes to variables differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np


def describe(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    spread = {"mean": array.mean(), "deviation": array.std(), "largest": array.max()}
    numbers = {key: float(number) for key, number in spread.items()}
    return {"shape": array.shape, "type": array.dtype.name, **numbers}


def save(work: Any, path: Path) -> None:
    import keras
    import tensorflow as tf

    # With TF32, the gradients of a deep untrained network differ too much to compare.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    model, optimizer = work.model, keras.optimizers.Adam(1e-4)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True, autograph=False)
    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    batch = tf.constant(work.x), tf.constant(work.y)
    path.write_bytes(step.experimental_get_compiler_ir(*batch)(stage="hlo_serialized"))
    variables = {id(each.value.handle): each for each in model.variables + optimizer.variables}
    captured = step.get_concrete_function(*batch).captured_inputs
    arguments = [*batch, *(variables.get(id(each), each) for each in captured)]
    path.with_suffix(".json").write_text(json.dumps(list(map(describe, arguments))))


def draw(random: np.random.Generator, like: dict[str, Any]) -> np.ndarray:
    if np.issubdtype(like["type"], np.integer):
        return np.asarray(random.integers(0, int(like["largest"]) + 1, like["shape"]), like["type"])
    values = random.standard_normal(like["shape"], np.float32) * like["deviation"] + like["mean"]
    return np.asarray(values, like["type"])


def differences(module: Path, device: str, room: Path) -> tuple[float, float]:
    """The relative difference of the loss, and the median of that of the other results."""
    random = np.random.default_rng(0)
    inputs: list[Path] = []
    for like in json.loads(module.with_suffix(".json").read_text()):
        inputs.append(room / f"input-{len(inputs)}.npy")
        np.save(inputs[-1], draw(random, like))
    for where, output in (("cpu", room / "want"), (device, room / "got")):
        command = ["run", str(module), *map(str, inputs), f"--device={where}", f"--output={output}"]
        subprocess.run(
            [sys.executable, "-m", "millstream", *command], check=True, stdout=subprocess.DEVNULL
        )

    def relative(number: int) -> float:
        want, got = (
            np.load(room / side / f"result-{number}.npy").astype(np.float64)
            for side in ("want", "got")
        )
        return float(np.linalg.norm(got - want)) / max(float(np.linalg.norm(want)), 1e-30)

    # Adam's moments start at zero, so two results in three are gradients or their squares.
    count = len(list((room / "want").iterdir()))
    return relative(0), float(np.median([relative(number) for number in range(1, count)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "replay"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tolerance", type=float, default=0.05)
    args = parser.parse_intermixed_args()
    if args.action == "save":
        os.environ["KERAS_BACKEND"] = "tensorflow"
        from models import MODELS

        args.folder.mkdir(parents=True, exist_ok=True)
        for name in args.names or MODELS:
            save(MODELS[name](False), args.folder / f"{name}.hlo")
        return
    agrees = []
    for name in args.names or sorted(each.stem for each in args.folder.glob("*.hlo")):
        with tempfile.TemporaryDirectory() as room:
            loss, rest = differences(args.folder / f"{name}.hlo", args.device, Path(room))
        print(f"{name:14} loss {loss:.1e}, variables {rest:.1e}", flush=True)
        agrees.append(loss < args.tolerance and rest < args.tolerance)
    sys.exit(not agrees or not all(agrees))


if __name__ == "__main__":
    main()
