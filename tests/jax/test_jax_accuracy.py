"""The bounds in docs/numerics.md, against NumPy and SciPy in a wider type."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from jax import lax

pytestmark = pytest.mark.skipif(
    "cpu" not in repr(jax.devices()[0]) or np.finfo(np.longdouble).bits == 64,
    reason="the bounds are the CPU's, and need a type wider than f64 to check",
)
TABLE = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
BOUNDS = {
    name: bounds
    for names, *bounds in re.findall(r"^\| (`.+`) \| ([\d.]+) \| ([\d.]+) \|", TABLE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}
SAME_NAMES = ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "sqrt", "cbrt")
REFERENCES = {
    **{name: getattr(np, name) for name in SAME_NAMES},
    "atan2": np.arctan2,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: scipy.special.erf(x.astype(np.float64)),
}


def samples(dtype, seed):
    """Every magnitude, and many more of those that programs meet."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    exponents = [random.uniform(limits.minexp, limits.maxexp - 1, 20_000)]
    exponents.append(random.uniform(-12, 10, 60_000))
    x = np.exp2(random.permutation(np.concatenate(exponents)))
    return (x * random.choice([-1, 1], len(x))).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_function_keeps_its_bound(name, dtype):
    inputs = [samples(dtype, seed) for seed in range(2 if name in ("atan2", "pow") else 1)]
    with jax.enable_x64(), np.errstate(all="ignore"):
        ours = np.asarray(jax.jit(getattr(lax, name))(*inputs))
        exact = REFERENCES[name](*(x.astype(np.longdouble) for x in inputs))
        rounded = exact.astype(dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~is_finite], rounded[~is_finite])
    is_normal = is_finite & (abs(rounded) >= 2 * np.finfo(dtype).tiny)
    errors = abs(ours[is_normal] - exact[is_normal]) / np.spacing(abs(rounded[is_normal]))
    assert errors.max() <= float(BOUNDS[name][dtype is np.float64])
