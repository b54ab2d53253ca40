"""Kinds of layer, forward and backward, against stock JAX. Sizes are odd on purpose."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_checks import matches_stock, normal, with_gradients

LAST_1D, LAST_2D = ("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")
CONVOLUTIONS = {
    "1-D causal": ((3, 37, 5), (4, 5, 19), LAST_1D, {"padding": [(6, 0)], "rhs_dilation": [2]}),
    "3x3": ((2, 11, 13, 17), (3, 3, 17, 35), LAST_2D, {}),
    "strided": ((2, 15, 12, 3), (5, 3, 3, 18), LAST_2D, {"window_strides": (2, 3)}),
    "dilated": ((2, 13, 11, 6), (3, 3, 6, 7), LAST_2D, {"rhs_dilation": (2, 3)}),
    "transposed": (
        (2, 5, 7, 9),
        (4, 3, 9, 5),
        LAST_2D,
        {"lhs_dilation": (2, 2), "padding": [(2, 2), (1, 2)]},
    ),
    "cropped": ((1, 9, 9, 4), (2, 2, 4, 3), LAST_2D, {"padding": [(-1, 2), (0, -2)]}),
    "grouped": ((3, 7, 9, 12), (3, 3, 4, 15), LAST_2D, {"feature_group_count": 3}),
    "depthwise": ((2, 9, 7, 19), (7, 7, 1, 38), LAST_2D, {"feature_group_count": 19}),
    "batch groups": ((4, 6, 5, 3), (2, 3, 3, 6), LAST_2D, {"batch_group_count": 2}),
    "channels first": ((2, 5, 9, 21), (7, 5, 3, 3), ("NCHW", "OIHW", "NCHW"), {}),
    "3-D": (
        (2, 5, 6, 7, 3),
        (3, 2, 3, 3, 10),
        ("NDHWC", "DHWIO", "NDHWC"),
        {"window_strides": (1, 2, 1)},
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    shape, filter_shape, numbers, options = CONVOLUTIONS[name]
    options = {"window_strides": (1,) * (len(shape) - 2), "padding": "SAME", **options}
    convolve = partial(lax.conv_general_dilated, dimension_numbers=numbers, **options)
    matches_stock(with_gradients(convolve), normal(0, *shape), normal(1, *filter_shape))


@pytest.mark.parametrize(("start", "op"), [(-np.inf, lax.max), (0.0, lax.add)])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME")])
def test_pooling(start, op, size, stride, padding):
    def pool(x):
        return lax.reduce_window(x, start, op, (1, size, size, 1), (1, stride, stride, 1), padding)

    # Rounding makes ties, where only the first of the largest gets the gradient.
    matches_stock(with_gradients(pool), normal(0, 2, 11, 9, 21).round())


def group_norm(x, scale):
    groups = x.reshape(*x.shape[:-1], 3, -1)
    return jax.nn.standardize(groups, (1, 3)).reshape(x.shape) * scale


def rms_norm(x, scale):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def batch_norm(x, scale):
    return jax.nn.relu(jax.nn.standardize(x, (0, 1)) * scale)


def log_softmax(x, scale):
    return jax.nn.log_softmax(x * scale, axis=1)


@pytest.mark.parametrize("norm", [group_norm, rms_norm, batch_norm, log_softmax])
def test_normalisation(norm):
    matches_stock(with_gradients(norm), normal(0, 5, 23, 39), normal(1, 39))


@pytest.mark.parametrize("reverse", [False, True])
def test_gru(reverse):
    def gru(xs, w, u):
        def cell(h, x):
            (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (
                jnp.split(product, 3, -1) for product in (x @ w, h @ u)
            )
            reset, keep = jax.nn.sigmoid(reset_x + reset_h), jax.nn.sigmoid(keep_x + keep_h)
            h = keep * h + (1 - keep) * jnp.tanh(new_x + reset * new_h)
            return h, h

        return lax.scan(cell, jnp.zeros((3, 17)), xs, reverse=reverse)[1]

    inputs = normal(0, 9, 3, 5), normal(1, 5, 51), normal(2, 17, 51) / 4
    matches_stock(with_gradients(gru), *inputs)


@pytest.mark.parametrize(("dtype", "tol"), [(jnp.float32, 1e-4), (jnp.bfloat16, 3e-2)])
def test_grouped_causal_attention(dtype, tol):
    attend = partial(jax.nn.dot_product_attention, is_causal=True)
    inputs = [normal(seed, 2, 19, heads, 24).astype(dtype) for seed, heads in enumerate((6, 2, 2))]
    matches_stock(with_gradients(attend), *inputs, tol=tol)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_resize(method):
    resize = partial(jax.image.resize, shape=(2, 11, 14, 3), method=method)
    matches_stock(with_gradients(resize), normal(0, 2, 5, 7, 3))
