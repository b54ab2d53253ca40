"""Inputs and comparisons that the JAX tests share."""

import re

import jax
import millstream
import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def f64(x):
    return np.asarray(x).astype(np.float64)


def close(got, want, tol=1e-4):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol * np.abs(want).max(initial=0))


def equal(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_array_equal(got, want)


def matches_stock(function, *inputs, tol=1e-4, platform="cpu"):
    """Compiles `function` for millstream and for a stock device, and compares the results."""
    ours, stock = (
        jax.tree.leaves(jax.jit(function)(*jax.device_put(inputs, jax.devices(name)[0])))
        for name in ("millstream", platform)
    )
    for got, want in zip(ours, stock, strict=True):
        assert (str(got.device), got.dtype) == ("millstream:0", want.dtype)
        if jax.dtypes.issubdtype(want.dtype, np.inexact):
            close(np.asarray(got).astype(complex), np.asarray(want).astype(complex), tol)
        else:
            equal(np.asarray(got), np.asarray(want))


def with_gradients(function):
    """Returns `function`'s result, and the gradients of a weighted sum of it."""

    def both(*inputs):
        result, pull_back = jax.vjp(function, *inputs)
        return result, pull_back(normal(99, *result.shape).astype(result.dtype))

    return both


def largest_in_loops(function, *args):
    """The most elements that any command writes in one trip of a loop."""
    largest, loops = 0, []
    text = millstream.explain(function, *args).text
    for indent, label in re.findall(r"^ *\d+( +)([a-z].*)", text, re.MULTILINE):
        loops = [depth for depth in loops if depth < len(indent)]
        if loops or label.startswith("loop of"):
            sizes = [int(size) // 4 for size in re.findall(r"copy (\d+) bytes", label)]
            shapes = re.findall(r"\d\[([\d,]+)\]", label)
            sizes += [np.prod(list(map(int, shape.split(",")))) for shape in shapes]
            largest = max([largest, *sizes])
        if label.startswith(("repeat", "while")):
            loops.append(len(indent))
    return largest
