"""The public functions that the sweep draws from, in families that take the same kind of input."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.signal
import jax.scipy.stats
import numpy as np
from jax import lax
from jax.experimental import sparse
from sweep_inputs import FLOATS, INEXACT, INTEGERS, NUMBERS, REALS, WIDE_FLOATS, Draw

# A function, then its inputs.
Call = tuple[Any, ...]
Family = Callable[[Draw, Any], Call]

MODULES = SimpleNamespace(**vars(jax), jnp=jnp, sparse=sparse)
FAMILIES: list[tuple[Family, list[str]]] = []


def public(name: str) -> Any:
    return attrgetter(name)(MODULES)


def family(**modules: str) -> Callable[[Family], Family]:
    """Registers a way to call some functions. In a module's name, `__` stands for a dot."""
    names = [f"{m.replace('__', '.')}.{f}" for m, listed in modules.items() for f in listed.split()]

    def register(build: Family) -> Family:
        FAMILIES.append((build, names))
        return build

    return register


@family(
    jnp="exp expm1 log log1p log2 sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh"
    " arctanh sinc i0 round floor sign reciprocal frexp nan_to_num",
    nn="relu gelu silu elu selu softplus sigmoid log_sigmoid mish hard_swish",
)
def unary(d: Draw, f: Any) -> Call:
    return f, d.fractions(d.shape(), d.pick([*FLOATS, "complex64"]))


@family(
    scipy__special="erf erfc erfinv gammaln digamma gamma ndtr ndtri log_ndtr logit i0e i1e entr",
    scipy__stats="norm.logpdf norm.cdf laplace.logpdf cauchy.cdf logistic.logpdf",
)
def special(d: Draw, f: Any) -> Call:
    return f, d.fractions(d.shape(), d.pick(WIDE_FLOATS))


@family(
    jnp="add multiply divide power maximum arctan2 hypot logaddexp remainder floor_divide copysign",
    scipy__special="xlogy betaln gammainc rel_entr",
    scipy__stats="gamma.logpdf t.logpdf",
)
def binary(d: Draw, f: Any) -> Call:
    shape, dtype = d.shape(), d.pick(FLOATS)
    other = tuple(d.pick([size, size, 1]) for size in shape)
    return f, d.fractions(shape, dtype), d.fractions(other, dtype)


@family(jnp="multiply floor_divide remainder gcd bitwise_xor right_shift minimum less")
def integer(d: Draw, f: Any) -> Call:
    x = d.any_array(INTEGERS)
    return f, x, d.derived(d.array(x.shape, x.dtype), lambda y: y % 7 + 1)


@family(
    jnp="sum mean max min var std argmax argmin ptp any all count_nonzero nansum nanmax nanmean"
    " linalg.norm",
    scipy__special="logsumexp",
)
def reduction(d: Draw, f: Any) -> Call:
    x = d.any_array(NUMBERS)
    return partial(f, axis=d.option("axis", [None, *range(len(x.shape))])), x


@family(nn="softmax log_softmax standardize", jnp="gradient unwrap trapezoid")
def along_floats(d: Draw, f: Any) -> Call:
    x = d.array(d.shape(), d.pick(FLOATS), "random")
    return partial(f, axis=d.axis(x.shape)), x


@family(jnp="cumsum nancumsum diff flip", lax="cummax cummin cumlogsumexp")
def running(d: Draw, f: Any) -> Call:
    x = d.any_array(WIDE_FLOATS * 2 + INTEGERS)
    return partial(f, axis=d.axis(x.shape)), x


@family(jnp="sort argsort median")
def ordering(d: Draw, f: Any) -> Call:
    x = d.array(d.shape(share=0.25), d.pick(REALS))
    return partial(f, axis=d.axis(x.shape)), x


@family(lax="top_k", jnp="partition")
def selection(d: Draw, f: Any) -> Call:
    x = d.array(d.shape(share=0.25), d.pick(REALS))
    k = min(d.option("k", [1, 5, 50]), x.shape[-1] - 1)
    return lambda x: f(x, k), x


@family(jnp="quantile nanquantile")
def quantiles(d: Draw, f: Any) -> Call:
    x = d.array(d.shape(share=0.25), d.pick(WIDE_FLOATS))
    return partial(f, q=np.array([0.1, 0.5, 0.9], np.float32), axis=d.axis(x.shape)), x


@family(jnp="unique nonzero flatnonzero argwhere")
def sized(d: Draw, f: Any) -> Call:
    x = d.indices(d.shape(share=0.25), d.option("values", [2, 100, 10_000]))
    return partial(f, size=math.prod(x.shape) // 4 + 1), x


@family(jnp="searchsorted digitize isin interp")
def search(d: Draw, f: Any) -> Call:
    known = d.array(d.shape(1, d.pick([1e-4, 1e-2])), "float32", "sorted")
    x = d.array(d.shape(1, 1 / 64 if f is jnp.isin else 1 / 4), "float32")
    forms = {jnp.searchsorted: lambda x, t: f(t, x), jnp.interp: lambda x, t: f(x, t, t * t)}
    return forms.get(f, f), x, known


@family(jnp="histogram bincount")
def counting(d: Draw, f: Any) -> Call:
    bins = d.option("bins", [4, 256, 10_000])
    if f is jnp.bincount:
        return partial(f, length=bins), d.indices(d.shape(1), bins)
    return partial(f, bins=bins, range=(-4, 4)), d.any_array(WIDE_FLOATS)


@family(jnp="transpose rot90 tril triu diagonal trace fft.fftshift")
def rearranging(d: Draw, f: Any) -> Call:
    return f, d.any_array(NUMBERS, d.pick([2, 3]))


@family(jnp="roll repeat")
def shifting(d: Draw, f: Any) -> Call:
    x = d.any_array(NUMBERS)
    count, axis = d.option("by", [2, 3]), d.axis(x.shape)
    return lambda x: f(x, count, axis), x


@family(jnp="concatenate stack")
def joining(d: Draw, f: Any) -> Call:
    shape, dtype = d.shape(share=0.5), d.pick(NUMBERS)
    axis, count = d.option("axis", [0, -1]), d.pick([2, 3, 5])
    return lambda *xs: f(xs, axis), *(d.array(shape, dtype) for _ in range(count))


@family(jnp="pad")
def padding(d: Draw, f: Any) -> Call:
    mode = d.option("mode", ["constant", "edge", "reflect", "wrap"])
    return partial(f, pad_width=d.pick([1, 2]), mode=mode), d.any_array(NUMBERS)


@family(jnp="packbits unpackbits")
def bits(d: Draw, f: Any) -> Call:
    x = d.any_array(["bool" if f is jnp.packbits else "uint8"])
    return partial(f, axis=d.axis(x.shape)), x


@family(nn="one_hot")
def one_hot(d: Draw, f: Any) -> Call:
    count, classes = d.shape(2)
    return partial(f, num_classes=classes), d.indices((count,), classes)


@family(jnp="take take_along_axis")
def gathering(d: Draw, f: Any) -> Call:
    x = d.any_array(NUMBERS)
    axis = d.axis(x.shape)
    shape = x.shape if f is jnp.take_along_axis else (x.shape[axis],)
    return partial(f, axis=axis), x, d.indices(shape, x.shape[axis])


@family(ops="segment_sum segment_max segment_min")
def segments(d: Draw, f: Any) -> Call:
    # XLA sums half types in their own precision, so its results cannot be compared with.
    x = d.any_array(WIDE_FLOATS * 2 + INTEGERS if f is jax.ops.segment_sum else REALS)
    count = max(x.shape[0] // d.option("each", [1, 8, 1000]), 2)
    places = d.indices(x.shape[:1], count)
    return partial(f, num_segments=count, indices_are_sorted=places.pattern == "sorted"), x, places


@family(lax="dynamic_update_slice_in_dim")
def updating(d: Draw, f: Any) -> Call:
    x = d.any_array(NUMBERS)
    axis = d.axis(x.shape)
    part = tuple(size // 2 if at == axis else size for at, size in enumerate(x.shape))
    return partial(f, axis=axis), x, d.array(part, x.dtype), d.indices((), part[axis], "random")


@family(jnp="matmul")
def products(d: Draw, f: Any) -> Call:
    batch = d.pick([(), (), d.shape(1, 1e-3)])
    rows, depth = d.shape(2, 1 / math.prod(batch))
    columns = d.pick([1, d.size(min(rows, depth) ** 0.5), d.size(min(rows, depth))])
    dtype = d.pick([*FLOATS, "complex64", "int8", "uint8", "int32"])
    result = d.option("to", [None, "int32"]) if "8" in dtype else None
    product, left = partial(f, preferred_element_type=result), d.array((*batch, rows, depth), dtype)
    if d.option("transposed", [False, True]):
        return lambda a, b: product(a, b.mT), left, d.array((*batch, columns, depth), dtype)
    return product, left, d.array((*batch, depth, columns), dtype)


@family(jnp="outer kron")
def outer_products(d: Draw, f: Any) -> Call:
    dtype = d.pick(NUMBERS)
    return f, *(d.array(d.shape(2, d.elements**-0.5), dtype) for _ in range(2))


@family(jnp="cov corrcoef")
def covariances(d: Draw, f: Any) -> Call:
    return f, d.array(tuple(sorted(d.shape(2))), d.pick(WIDE_FLOATS), "random")


@family(jnp="cross vecdot")
def short_vectors(d: Draw, f: Any) -> Call:
    shape, dtype = (*d.shape(1, 1 / 3), 3), d.pick(FLOATS)
    return f, d.array(shape, dtype, "random"), d.array(shape, dtype, "random")


@family(jnp="polyval")
def polynomials(d: Draw, f: Any) -> Call:
    dtype = d.pick(WIDE_FLOATS)
    return f, d.array((d.pick([4, 30]),), dtype), d.fractions(d.shape(), dtype)


@family(lax="conv_general_dilated")
def convolutions(d: Draw, f: Any) -> Call:
    rank, dtype = d.pick([1, 2, 2, 3]), d.pick([*FLOATS, "int8"])
    channels, features, batch = d.pick([3, 16, 40, 64]), d.pick([1, 2]), d.pick([1, 4])
    groups = d.option("groups", [1, 1, 1, channels])
    side = d.size((d.elements / 4 / batch / channels) ** (1 / rank))
    taps, stride, axes = d.pick([1, 3, 3, 5]), d.option("stride", [1, 1, 2]), "DHW"[-rank:]
    convolve = partial(
        f,
        window_strides=(stride,) * rank,
        padding="SAME",
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=groups,
        preferred_element_type="int32" if dtype == "int8" else None,
    )
    weights = d.array((*[taps] * rank, channels // groups, channels * features), dtype, "random")
    return convolve, d.array((batch, *[side] * rank, channels), dtype), weights


@family(jnp="convolve correlate", scipy__signal="convolve2d fftconvolve")
def filters(d: Draw, f: Any) -> Call:
    rank, dtype = 1 if f in (jnp.convolve, jnp.correlate) else 2, d.pick(WIDE_FLOATS)
    shape, taps = d.shape(rank, 0.25), d.pick([3, 7, 31 if rank == 1 else 11])
    window = tuple(min(taps, size) for size in shape)
    return partial(f, mode="same"), d.array(shape, dtype), d.array(window, dtype)


@family(lax="reduce_window")
def pooling(d: Draw, f: Any) -> Call:
    channels, size = d.pick([1, 3, 32]), d.option("size", [2, 3])
    side, stride = d.size((d.elements / 2 / channels) ** 0.5), d.option("stride", [1, 2])
    start, op = (-np.inf, lax.max) if d.option("max", [True, False]) else (0.0, lax.add)
    x = d.array((2, side, side, channels), d.pick(FLOATS), "random")
    return lambda x: f(x, start, op, (1, size, size, 1), (1, stride, stride, 1), "SAME"), x


@family(image="resize")
def resizing(d: Draw, f: Any) -> Call:
    side, method = d.size((d.elements / 12) ** 0.5), d.option("by", ["nearest", "linear", "cubic"])
    new = max(int(side * d.option("scale", [0.4, 2])), 1)
    return partial(f, shape=(new, new, 3), method=method), d.array((side, side, 3), "float32")


@family(scipy__ndimage="map_coordinates")
def warping(d: Draw, f: Any) -> Call:
    x = d.any_array(WIDE_FLOATS, 2)
    places = d.fractions((2, *d.shape(1, 0.25)), x.dtype)
    return lambda x, at: f(x, [at[0] * x.shape[0], at[1] * x.shape[1]], 1), x, places


@family(nn="dot_product_attention")
def attention(d: Draw, f: Any) -> Call:
    heads, width, dtype = d.pick([1, 4]), d.pick([16, 64]), d.pick(["float32", "bfloat16"])
    shape = (2, d.size((d.elements / heads) ** 0.5), heads, width)
    attend = partial(f, is_causal=d.option("causal", [False, True]))
    return attend, *(d.array(shape, dtype, "random") for _ in range(3))


@family(jnp__fft="fft ifft rfft irfft fft2 rfft2 fftn rfftn", scipy__fft="dct dctn")
def transforms(d: Draw, f: Any) -> Call:
    return f, d.any_array(INEXACT)


@family(
    jnp__linalg="cholesky inv slogdet eigvalsh svdvals pinv",
    scipy__linalg="lu_factor expm",
)
def of_matrices(d: Draw, f: Any) -> Call:
    return f, d.matrices(INEXACT, most=1024)


@family(jnp__linalg="solve", scipy__linalg="solve_triangular")
def solving(d: Draw, f: Any) -> Call:
    a = d.matrices(INEXACT)
    return f, a, d.array((*a.shape[:-1], d.pick([1, 8, a.shape[-1]])), a.dtype)


@family(jnp__linalg="eigh")
def eigenvectors(d: Draw, f: Any) -> Call:
    def root(a: Any) -> Any:
        values, vectors = f(a)
        return vectors * jnp.sqrt(values)[..., None, :] @ vectors.conj().mT

    return root, d.matrices(INEXACT, most=1024)


@family(jnp__linalg="qr svd lstsq")
def of_tall_matrices(d: Draw, f: Any) -> Call:
    columns, rows = sorted(d.shape(2, 1 / 8))
    a = d.array((2 * rows, min(columns, 512)), d.pick(WIDE_FLOATS), "random")
    # Signs are free, so the results are put in forms that do not have them.
    forms = {
        jnp.linalg.qr: lambda a: [x * x for x in f(a)],
        jnp.linalg.svd: lambda a: (usv := f(a, full_matrices=False))[0] @ usv[2],
        jnp.linalg.lstsq: lambda a: f(a, jnp.sin(a[:, 0]))[0],
    }
    return forms[f], a


@family(random="uniform normal bits exponential gumbel laplace logistic rademacher")
def sampling(d: Draw, f: Any) -> Call:
    shape = d.option("shape", [d.shape()])
    return lambda seed: f(jax.random.key(seed), shape), d.indices((), 1000, "random")


@family(random="bernoulli gamma poisson dirichlet categorical permutation")
def sampling_from(d: Draw, f: Any) -> Call:
    x, seed = d.fractions(d.shape(share=1 / 16), "float32"), d.indices((), 1000, "random")
    return lambda x, seed: f(jax.random.key(seed), x), x, seed


@family(sparse="bcoo_dot_general bcoo_todense bcoo_reduce_sum")
def sparse_matrices(d: Draw, f: Any) -> Call:
    width, dtype = d.pick([(), (), (4,), (32,)]), d.pick(WIDE_FLOATS)
    (count,) = d.shape(1, 0.25 if f is not sparse.bcoo_dot_general or not width else 1 / 16)
    side = d.size(count**0.5 * 2 if f is sparse.bcoo_todense else count / d.pick([4, 50]))
    forms = {
        sparse.bcoo_dot_general: lambda a, x: a @ x,
        sparse.bcoo_todense: lambda a, _: f(a),
        sparse.bcoo_reduce_sum: lambda a, _: f(a, axes=(1,)).todense(),
    }

    def call(data: Any, rows: Any, columns: Any, x: Any) -> Any:
        return forms[f](sparse.BCOO((data, jnp.stack([rows, columns], 1)), shape=(side, side)), x)

    places = d.indices((count,), side), d.indices((count,), side, "random")
    return call, d.array((count,), dtype), *places, d.array((side, *width), dtype)


@family(lax="scan associative_scan")
def recurrences(d: Draw, f: Any) -> Call:
    shape, dtype = d.shape(share=0.25), d.pick(WIDE_FLOATS)
    # XLA launches each step of a loop on a GPU.
    shape = (min(shape[0], 2000), *shape[1:]) if f is lax.scan else shape
    forms = {
        lax.scan: lambda a, b: f(lambda h, x: (jnp.tanh(x[0] * h + x[1]), h), b[0], (a, b))[1],
        lax.associative_scan: lambda a, b: f(
            lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b)
        ),
    }
    return forms[f], d.fractions(shape, dtype), d.array(shape, dtype)


@family(lax="while_loop")
def iterations(d: Draw, f: Any) -> Call:
    def root(x: Any) -> Any:
        return f(lambda r: abs(r * r - x).max() > 1e-4, lambda r: (r + x / r) / 2, x + 100)

    return root, d.fractions(d.shape(share=0.25), d.pick(WIDE_FLOATS))
