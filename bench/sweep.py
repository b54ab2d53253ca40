"""Times seeded draws of JAX's public functions on millstream and on the stock device.

A draw is a function with its types, shapes and data, alone or under `grad` or `vmap`. Its seed and
number give the same draw again. Exits 1 if a call fails, a result differs, or a lead is too small.
"""

import argparse
import math
import os
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sweep_calls import FAMILIES, Family, public
from sweep_inputs import Draw, Input

# The powers of two that a call's elements lie between, without and with `--large`.
SIZES = {False: (8, 21), True: (16, 24)}
TRANSFORMS = ["", "", "", "grad", "vmap"]
BATCH_SECONDS = 0.004
MOST_COMPARED = 1 << 18


@dataclass(frozen=True)
class Case:
    label: str
    function: Callable[..., Any]
    inputs: list[Input]

    def types(self) -> Any:
        """A context in which 64-bit types exist, if the inputs have any."""
        return jax.enable_x64(any(x.dtype in ("float64", "int64") for x in self.inputs))

    def abstract_inputs(self, device: Any = None) -> list[Any]:
        sharding = device and jax.sharding.SingleDeviceSharding(device)
        return [
            jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype), sharding=sharding)
            for x in self.inputs
        ]

    def results(self) -> list[Any]:
        with self.types():
            return jax.tree.leaves(jax.eval_shape(self.function, *self.abstract_inputs()))

    def compiled(self, device: Any) -> Any:
        with self.types():
            return jax.jit(self.function).lower(*self.abstract_inputs(device)).compile()


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.dtype(x.dtype), jnp.inexact)


def under_grad(case: Case, draw: Draw) -> Case:
    """The gradients of its inexact inputs, for drawn cotangents."""
    cotangents = [
        draw.array(y.shape, str(y.dtype), "random") for y in case.results() if is_inexact(y)
    ]
    count, varied = len(case.inputs), [at for at, x in enumerate(case.inputs) if is_inexact(x)]
    if not (cotangents and varied):
        raise TypeError("there is nothing to differentiate")

    def gradients(*inputs: Any) -> Any:
        def forward(values: dict[int, Any]) -> list[Any]:
            results = case.function(*(values.get(at, x) for at, x in enumerate(inputs[:count])))
            return [y for y in jax.tree.leaves(results) if is_inexact(y)]

        return jax.vjp(forward, {at: inputs[at] for at in varied})[1](list(inputs[count:]))

    return Case(case.label, gradients, case.inputs + cotangents)


def under_vmap(case: Case, batch: int) -> Case:
    inputs = [replace(x, shape=(batch, *x.shape)) for x in case.inputs]
    return Case(case.label, jax.vmap(case.function), inputs)


def drawn(families: list[tuple[Family, list[str]]], seed: int, large: bool, number: int) -> Case:
    """Draws again while JAX refuses the call, as it does an integer's gradient."""
    chance = random.Random(f"{seed} {number}")
    # A family of many functions comes up more often, but does not crowd out the others.
    ((build, names),) = chance.choices(families, [len(names) ** 0.5 for _, names in families])
    name = chance.choice(names)
    for _ in range(100):
        transform = chance.choice(TRANSFORMS)
        batch = chance.choice([3, 16, 100]) if transform == "vmap" else 1
        draw = Draw(chance, math.ceil(2 ** chance.uniform(*SIZES[large]) / batch))
        function, *inputs = build(draw, public(name))
        details = ", ".join([*map(str, inputs), *draw.notes])
        prefix = {"": "", "grad": "grad ", "vmap": f"vmap[{batch}] "}[transform]
        case = Case(f"{number:4} {prefix}{name}({details})", function, inputs)
        try:
            case = under_grad(case, draw) if transform == "grad" else case
            case = under_vmap(case, batch) if transform == "vmap" else case
            case.results()
            return case
        except (TypeError, ValueError, NotImplementedError) as error:
            refusal = error
    raise refusal


def seconds_per_call(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        last = call()
    jax.block_until_ready(last)
    return (time.perf_counter() - start) / count


def best_times(calls: list[Callable[[], Any]]) -> list[float]:
    """Times the calls by turns, so that a busy moment does not fall on one alone."""
    best = [seconds_per_call(call, 1) for call in calls]
    for _ in range(3):
        for side, call in enumerate(calls):
            if best[side] < 0.1:
                count = min(math.ceil(BATCH_SECONDS / best[side]), 100)
                best[side] = min(best[side], seconds_per_call(call, count))
    return best


def difference(ours: Any, stock: Any) -> float:
    """The error as a share of the result's norm, leaving out infinities and NaNs that both have."""
    ours, stock = (np.asarray(x).ravel()[:: x.size // MOST_COMPARED | 1] for x in (ours, stock))
    ours, stock = ours.astype(np.complex128), stock.astype(np.complex128)
    differs = (ours != stock) & ~(np.isnan(ours) & np.isnan(stock))
    error, size = abs(ours[differs] - stock[differs]), abs(stock[np.isfinite(stock)])
    return math.sqrt(np.square(error).sum() / (np.square(size).sum() + 1e-60))


def tolerance(case: Case, result: Any) -> float:
    sizes = [jnp.dtype(x.dtype).itemsize for x in [*case.inputs, result] if is_inexact(x)]
    # A GPU's products may be in TF32.
    return 0 if not sizes else 0.05 if min(sizes) == 2 else 0.005


def measure(case: Case, programs: list[Any], devices: list[Any]) -> tuple[list[float], str]:
    """The seconds on each device, and what is wrong with the results."""
    arrays = [x.array() for x in case.inputs]
    with case.types():
        calls: list[Callable[[], Any]] = [
            partial(program, *jax.device_put(arrays, device))
            for program, device in zip(programs, devices, strict=True)
        ]
        pairs = zip(*(jax.tree.leaves(call()) for call in calls), strict=True)
        errors = [(difference(x, y), tolerance(case, y)) for x, y in pairs]
        faults = [f" DIFFERS by {error:.0e}" for error, most in errors if not error <= most]
        return best_times(calls), "".join(faults[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs of names: 'jnp.fft.*'")
    parser.add_argument("--stock", default="cpu", help="the JAX platform to compare with")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of draws to run again")
    parser.add_argument("--large", action="store_true", help="sizes that fill a GPU")
    parser.add_argument("--median", type=float, default=0, help="the least median lead")
    parser.add_argument("--worst", type=float, default=0, help="the least lead on any one")
    args = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in args.patterns)

    families = [(build, kept) for build, names in FAMILIES if (kept := [*filter(is_wanted, names)])]
    if not families:
        parser.error(f"the functions are {' '.join(n for _, names in FAMILIES for n in names)}")
    warnings.simplefilter("ignore")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    devices = [jax.devices()[0], jax.devices(args.stock)[0]]
    if devices[0] == devices[1]:
        parser.error(f"millstream is not in use: the default device is {devices[0]}")

    jobs = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for number in args.only or range(args.draws):
            case = drawn(families, args.seed, args.large, number)
            jobs.append((case, [pool.submit(case.compiled, device) for device in devices]))

    rows, faults = [], []
    for case, (ours, stock) in jobs:
        if stock.exception():
            print(f"stock JAX cannot compile {case.label}", flush=True)
            continue
        try:
            (our_time, stock_time), fault = measure(case, [ours.result(), stock.result()], devices)
        except Exception as failure:
            faults.append(f"{case.label} FAILED: {failure!r}"[:400])
            print(faults[-1], flush=True)
            continue
        lead = stock_time / our_time
        line = f"{lead:7.2f}x {our_time * 1e6:9.1f} us, stock {stock_time * 1e6:9.1f} {case.label}"
        rows.append((lead, line + fault))
        faults += [line + fault] * bool(fault)
        print(line + fault, flush=True)

    print("\nThe slowest:", *(line for _, line in sorted(rows)[:25]), sep="\n")
    if faults:
        print("\nFailed or different:", *faults, sep="\n")
    leads = [lead for lead, _ in rows] or [math.nan]
    median, worst, behind = statistics.median(leads), min(leads), sum(lead < 1 for lead in leads)
    print(f"\n{len(rows)} draws: median lead {median:.2f}x, worst {worst:.3f}x, {behind} under 1x")
    sys.exit(bool(faults) or median < args.median or worst < args.worst)


if __name__ == "__main__":
    main()
