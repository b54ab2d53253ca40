"""Other libraries' CPU kernels, called through XLA's FFI."""

import ctypes
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_checks import close, equal, matches_stock, normal


@pytest.fixture(scope="module", autouse=True)
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, Path(__file__).with_name("kernels.cc"), "-o", path], check=True)
    library = ctypes.CDLL(path)
    for name in ("scale", "number", "settings", "measure", "later"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)))
    return library


def scale(x, by=2):
    call = jax.ffi.ffi_call("scale", x, vmap_method="broadcast_all")
    return call(x, by=np.float32(by))


def test_a_kernel_runs_between_compiled_code():
    x = normal(0, 33, 7)
    close(jax.jit(lambda x: jnp.tanh(scale(x + 1, 3)) + scale(x))(x), np.tanh(3 * x + 3) + 2 * x)
    assert "call the host" in millstream.explain(scale, x).text


@pytest.mark.parametrize(("has_side_effect", "calls"), [(False, 2), (True, 3)])
def test_equal_calls_are_merged_unless_they_have_effects(has_side_effect, calls):
    def thrice(x):
        call = jax.ffi.ffi_call("scale", x, has_side_effect=has_side_effect)
        return sum(call(x + 1, by=np.float32(by)) for by in (2, 3, 2))

    x = normal(0, 5)
    close(jax.jit(thrice)(x), 7 * x + 7)
    assert millstream.explain(thrice, x).text.count("  call the host") == calls


def test_in_loops_and_branches():
    def step(x, i):
        x = jax.lax.cond(i % 2 == 0, scale, lambda x: scale(x, -0.25), x)
        return x, x.sum()

    matches_stock(
        lambda x: jax.vmap(lambda x: jax.lax.scan(step, x, jnp.arange(5)))(x), normal(0, 3, 9)
    )


@pytest.mark.parametrize("layout", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_layouts_and_aliases(layout):
    def number(x):
        options = {"input_layouts": [layout], "output_layouts": layout}
        return jax.ffi.ffi_call("number", x, input_output_aliases={0: 0}, **options)(x), x

    matches_stock(number, normal(0, 2, 3, 5), tol=0)


def test_every_kind_of_attribute():
    got = jax.ffi.ffi_call("settings", jax.ShapeDtypeStruct((10,), np.float32))(
        flag=True,
        small=np.int8(-3),
        large=np.int64(-(2**40)),
        unsigned=np.uint32(2**31),
        precise=0.5,
        text="größe",
        nested={"inner": np.int32(-7)},
        equal=np.full(3, 4, np.int32),
    )
    equal(got, [1, -3, -(2**40), 2**31, 0.5, 7, -7, 4, 4, 4])


def test_any_number_of_operands_of_any_type():
    def measure(*operands):
        results = [jax.ShapeDtypeStruct((3,), np.int32)] * len(operands)
        return jax.ffi.ffi_call("measure", results)(*operands)

    types = [bool, np.uint16, jnp.bfloat16, np.complex64, jnp.float8_e4m3fn]
    shapes = [(0,), (), (2, 3), (4, 0, 2), (5,)]
    matches_stock(measure, *map(np.ones, shapes, types))


def test_a_kernel_that_finishes_on_another_thread():
    x = normal(0, 100)
    equal(jax.jit(lambda x: jax.ffi.ffi_call("later", x)(x) + 1)(x), 1 - x)


@pytest.mark.parametrize(("by", "message"), [(0, "nothing would be left"), (101, "too much")])
def test_an_error_is_raised_and_the_next_call_works(by, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        scale(jnp.ones(3), by).block_until_ready()
    equal(scale(jnp.ones(3)), [2, 2, 2])


def test_on_several_devices():
    mesh, rows = Mesh(jax.devices(), ("rows",)), PartitionSpec("rows")
    x = jax.device_put(normal(0, 8, 3), NamedSharding(mesh, rows))
    equal(jax.jit(scale)(x), 2 * np.asarray(x))
    equal(
        jax.jit(jax.shard_map(scale, mesh=mesh, in_specs=rows, out_specs=rows))(x),
        2 * np.asarray(x),
    )


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="XLA has no CPU kernel on a card")
def test_a_kernel_that_keeps_state_falls_back(kernels):
    capsule, function = jax.ffi.pycapsule, ctypes.CFUNCTYPE(None)
    identity = function(ctypes.c_void_p.in_dll(kernels, "counter_id").value)
    kind = {"type_id": capsule(identity), "type_info": capsule(kernels.counter_info)}
    jax.ffi.register_ffi_type("counter", kind)
    stages = {"instantiate": capsule(kernels.start), "execute": capsule(kernels.count)}
    jax.ffi.register_ffi_target("count", stages)
    count = jax.jit(jax.ffi.ffi_call("count", jax.ShapeDtypeStruct((), np.int32)))
    before = millstream.stats()["fallbacks"]
    equal(jnp.stack([count() for _ in range(3)]), [1, 2, 3])
    assert millstream.stats()["fallbacks"] == before + 3


def test_factorisations_that_are_left_to_lapack():
    def factorise(a):
        qr = jax.scipy.linalg.qr(a, pivoting=True)
        return jax.scipy.linalg.schur(a), jax.scipy.linalg.hessenberg(a, calc_q=True), qr

    matches_stock(factorise, normal(0, 6, 6))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("shape", [(2, 0, 0), (0, 4), (4, 0), (0, 3, 3)])
def test_empty_matrices_natively_and_from_an_export(shape, dtype):
    def factorise(a):
        is_square = shape[-1] == shape[-2]
        return jax.lax.linalg.svd(a), jax.lax.linalg.lu(a), is_square and jax.lax.linalg.eig(a)

    a = np.zeros(shape, dtype)
    matches_stock(factorise, a)
    if jax.default_backend() == "cpu":
        matches_stock(jax.export.export(jax.jit(factorise))(a).call, a)
