"""What programs do on an NVIDIA card that passes for JAX's own. `nvcc` must be on the path."""

import ctypes
import gc
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas, sparse
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.sparse.linalg import spsolve
from jax_checks import close, equal, matches_stock, normal, with_gradients

pytestmark = pytest.mark.skipif("jax.default_backend() != 'gpu'", reason="needs JAX's CUDA plugin")
matches_cuda = partial(matches_stock, platform="cuda")


@contextmanager
def fallbacks(count):
    before = millstream.stats()["fallbacks"]
    yield
    assert millstream.stats()["fallbacks"] == before + count


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = ["-std=c++17", "-shared", "-Xcompiler", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["nvcc", *flags, Path(__file__).with_name("kernels.cu"), "-o", path], check=True)
    library = ctypes.CDLL(path)
    for name, version in (("cuda_scale", 1), ("cuda_number", 1), ("cuda_negate", 0)):
        capsule = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(name, capsule, "CUDA", api_version=version)
    with fallbacks(0):
        yield library


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def scale(x, by=2):
    return jax.ffi.ffi_call("cuda_scale", x, vmap_method="broadcast_all")(x, by=np.float32(by))


def double(x):
    from jax.experimental.pallas import triton

    def kernel(source, result):
        result[...] = 2 * source[...]

    options = {"compiler_params": triton.CompilerParams(), "input_output_aliases": {0: 0}}
    return pallas.pallas_call(kernel, out_shape=x, **options)(x)


def test_names_and_attributes():
    ours, stock = jnp.ones(3).device, jax.devices("cuda")[0]
    assert ours == jax.devices("gpu")[0] != stock
    for name in ("platform", "device_kind", "compute_capability", "core_count"):
        assert getattr(ours, name) == getattr(stock, name)
    x = jnp.arange(3.0)
    close(jax.jit(lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.cos))(x), np.cos(x))
    equal(jax.jit(jnp.add)(jax.device_put(x, ours), jax.device_put(x, stock)), [0, 2, 4])


@pytest.mark.idle
def test_a_fallback_starts_jaxs_plugin_only_when_it_is_needed(python):
    program = f"""
import sys, jax, millstream
sys.path.append({str(Path(__file__).parent)!r})
from test_jax_cuda import double
assert jax.devices("gpu") == jax.devices("cuda") == jax.devices()
print(jax.jit(double)(jax.numpy.arange(4.0)), millstream.stats()["fallbacks"])"""
    child = python(program, JAX_PLATFORMS="millstream,cpu")
    assert child.stdout == "[0. 2. 4. 6.] 1\n", child.stderr


@pytest.mark.idle
def test_without_jaxs_plugin_a_card_passes_for_the_cpu(python):
    program = """
import sys, jax, numpy as np
sys.modules.update(dict.fromkeys(["jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13"]))
print(jax.default_backend(), np.from_dlpack(jax.numpy.arange(2) + 1))"""
    child = python(program, JAX_PLATFORMS="")
    assert child.stdout == "cpu [1 2]\n" and "using cuda" in child.stderr, child.stderr


class TestArraysOfOtherLibraries:
    def test_torch_shares_memory_both_ways(self, torch):
        x = jnp.arange(1e6) + 1
        tensor = torch.from_dlpack(x)
        assert tensor.is_cuda and tensor.data_ptr() == x.unsafe_buffer_pointer()
        back = jnp.from_dlpack(tensor)
        assert (back.device, back.unsafe_buffer_pointer()) == (x.device, tensor.data_ptr())
        negate = jax.jit(jnp.negative, donate_argnums=0)
        equal(negate(back), negate(x))
        equal(tensor.cpu(), np.arange(1e6) + 1)

    @pytest.mark.parametrize("copy", [None, True])
    def test_any_dense_tensor(self, torch, copy):
        rows = torch.tensor(normal(0, 4, 16)).cuda()
        for tensor in (rows, rows.T, rows.ravel()[1:], rows[:0], rows[1, 1], rows > 0):
            x = jnp.from_dlpack(tensor, copy=copy)
            assert str(x.device) == "millstream:0"
            equal(x, tensor.cpu())
            equal(x + 1, (tensor + 1).cpu())
        x, before = jnp.from_dlpack(rows, copy=copy), rows.cpu()
        assert (x.unsafe_buffer_pointer() != rows.data_ptr()) == bool(copy)
        equal(jnp.from_dlpack(rows, device=jax.devices("cpu")[0]) + 0, before)

    def test_an_import_waits_for_its_producer(self, torch):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(200_000_000)
            assert jnp.from_dlpack(tensor.add_(1)).sum() == 1000

    def test_an_export_waits_for_its_program(self, torch):
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2_000_000, lambda _, x: x + jnp.sign(x), x))
        assert torch.from_dlpack(slow(jnp.ones(4))).sum() == 8_000_004

    def test_the_cuda_array_interface(self):
        cupy = pytest.importorskip("cupy")
        x = jnp.array(cupy.arange(5.0, dtype="float32")) + 1
        assert str(x.device) == "millstream:0"
        assert cupy.asarray(x).data.ptr == x.unsafe_buffer_pointer()
        equal(cupy.asarray(x).get(), [1, 2, 3, 4, 5])

    def test_pinned_arrays_leave_the_card(self, torch):
        x = (jnp.arange(2.0**22) + 1).block_until_ready()
        before = millstream.stats()["bytes_in_use"]
        pinned = jax.device_put(x, x.sharding.with_memory_kind("pinned_host")).block_until_ready()
        assert millstream.stats()["bytes_in_use"] <= before
        assert ctypes.c_float.from_address(pinned.unsafe_buffer_pointer()).value == 1
        equal(pinned, x)
        equal(jax.device_put(pinned, x.sharding) + 0, x)
        equal(jax.device_put(np.asarray(x), pinned.sharding), x)
        equal(jnp.from_dlpack(torch.ones(3).pin_memory()), [1, 1, 1])


@pytest.mark.usefixtures("kernels")
class TestKernels:
    def test_between_compiled_code(self):
        x = normal(0, 33, 7)
        both = jax.jit(lambda x: jnp.tanh(scale(x + 1, 3)) + scale(x))
        close(both(x), np.tanh(3 * x + 3) + 2 * x)

    def test_in_loops_and_branches(self):
        def step(x, i):
            x = jax.lax.cond(i % 2 == 0, scale, lambda x: scale(x, -0.25), x)
            return x, x.sum()

        def grow(x):
            return jax.lax.while_loop(lambda x: abs(x).sum() < 1e3, scale, x)

        matches_cuda(lambda x: (jax.lax.scan(step, x, jnp.arange(5)), grow(x)), normal(0, 3, 9))

    def test_a_long_loop_reuses_its_scratch_memory(self):
        x = jnp.ones(1 << 14).block_until_ready()
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: scale(x, -1), x))
        before = millstream.stats()["allocations"]
        equal(loop(x), x)
        assert millstream.stats()["allocations"] < before + 10

    @pytest.mark.parametrize("layout", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
    def test_layouts_and_aliases(self, layout):
        def number(x):
            options = {"input_layouts": [layout], "output_layouts": layout}
            return jax.ffi.ffi_call("cuda_number", x, input_output_aliases={0: 0}, **options)(x), x

        matches_cuda(number, normal(0, 2, 3, 5), tol=0)

    def test_the_older_convention(self):
        x, options = normal(0, 70), {"custom_call_api_version": 2, "legacy_backend_config": "F"}
        equal(jax.ffi.ffi_call("cuda_negate", x, **options)(x), -x)

    def test_an_error_is_raised_and_the_next_call_works(self):
        with pytest.raises(jax.errors.JaxRuntimeError, match="nothing would be left"):
            scale(jnp.ones(3), 0).block_until_ready()
        equal(scale(jnp.ones(3)), [2, 2, 2])

    def test_jaxs_own(self):
        def solve(a, x):
            matrix = sparse.csr_fromdense(a, nse=a.size)
            parts = matrix.data, matrix.indices, matrix.indptr
            reduced = jax.lax.linalg.tridiagonal(a)[1:3]
            updated = jax.lax.linalg.cholesky_update(jnp.triu(a), x)
            return matrix @ x, spsolve(*parts, x), reduced, updated

        matches_cuda(solve, normal(0, 9, 9) + 5 * np.eye(9, dtype="f"), normal(1, 9))

    def test_buffer_callback(self):
        cupy = pytest.importorskip("cupy")

        def callback(context, result, x):
            with cupy.cuda.ExternalStream(context.stream):
                cupy.asarray(result)[...] = cupy.asarray(x) + 1

        x = normal(0, 7)
        close(jax.jit(lambda x: buffer_callback(callback, x)(2 * x) * 3)(x), 6 * x + 3)


@pytest.mark.parametrize("shape", [(2, 2), (7, 7), (3, 30, 30), (200, 200)])
def test_spectra_have_stock_jaxs_signs_and_order(shape):
    with fallbacks(0):
        linalg = jnp.linalg
        matches_cuda(lambda a: (linalg.eigh(a), linalg.svd(a), linalg.eig(a)), normal(0, *shape))


@pytest.mark.parametrize("unit", [0, 1j])
@pytest.mark.parametrize(("batch", "size"), [((), 5), ((300,), 5), ((), 300)])
def test_an_export_is_stock_jaxs_and_runs_here(batch, size, unit):
    def factorise(a, tall):
        linalg, square = jax.lax.linalg, a @ a.mT.conj() / size + jnp.eye(size)
        spectra = jnp.linalg.eigvalsh(square), linalg.svd(tall, compute_uv=False)
        banded = linalg.tridiagonal_solve(a[..., 0], a[..., 1] + 9, a[..., 2], a)
        draws = jax.random.bits(jax.random.key(3), a.shape)
        return linalg.cholesky(square), linalg.lu(tall), linalg.qr(tall), spectra, banded, draws

    shapes = [(*batch, rows, size) for rows in (size, size + 2)]
    inputs = [normal(0, *shape) + unit * normal(1, *shape) for shape in shapes]
    exported = jax.export.export(jax.jit(factorise))(*inputs)
    assert exported.platforms == ("cuda",) and "cusolver_getrf" in exported.mlir_module()
    with fallbacks(0):
        matches_cuda(exported.call, *inputs, tol=1e-3)
        matches_cuda(factorise, *inputs, tol=1e-3)


LENGTH = 256
LENGTHS = {"query_seq_lengths": np.int32([256, 70]), "key_value_seq_lengths": np.int32([9, 200])}
ATTENTION = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "sliding": {"is_causal": True, "local_window_size": (40, 0)},
    "padded": LENGTHS,
    "padded_and_causal": {**LENGTHS, "is_causal": True},
    "masked": {"mask": normal(5, 2, 1, LENGTH, LENGTH) > 0},
}


def heads(dtype, *counts, width=64):
    return [normal(at, 2, LENGTH, it, width).astype(dtype) for at, it in enumerate(counts)]


class TestCudnnAttention:
    attend = staticmethod(partial(jax.nn.dot_product_attention, implementation="cudnn"))

    @pytest.fixture(autouse=True)
    def default_precision(self):
        with jax.default_matmul_precision("default"):
            yield

    @pytest.mark.parametrize("variant", ATTENTION)
    @pytest.mark.parametrize(("dtype", "shared"), [("bfloat16", 2), ("float16", 4)])
    def test_it_is_compiled_here(self, variant, dtype, shared):
        function = with_gradients(partial(self.attend, **ATTENTION[variant]))
        inputs = heads(dtype, 4, shared, shared)
        with fallbacks(0):
            matches_cuda(function, *inputs, tol=3e-2)
        memory = jax.jit(function).lower(*inputs).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 2 * 4 * LENGTH * LENGTH * 2

    @pytest.mark.parametrize("sizes", [(1, 4), (2, 4)])
    def test_the_gradient_of_a_bias(self, sizes):
        bias = normal(7, *sizes, LENGTH, LENGTH).astype("bfloat16")
        matches_cuda(with_gradients(self.attend), *heads("bfloat16", 4, 4, 4), bias, tol=3e-2)

    def test_heads_first_with_fewer_queries_and_the_residual(self):
        def attend(*inputs):
            q, k, v = (x.swapaxes(1, 2) for x in inputs)
            options = {"mask_type": cudnn.MaskType.CAUSAL, "return_residual": True, "scale": 0.1}
            return cudnn.dot_product_attention(q[:, :, :100], k, v, qkv_layout="BNTH", **options)

        matches_cuda(attend, *heads("bfloat16", 4, 2, 2), tol=3e-2)

    @pytest.mark.idle
    def test_wide_heads_fall_back(self):
        with fallbacks(1):
            matches_cuda(self.attend, *heads("bfloat16", 2, 2, 2, width=256), tol=0)


class TestFallbacks:
    def test_a_triton_kernel(self):
        x = jnp.arange(128.0)
        with fallbacks(1):
            y = jax.jit(lambda x: double(x) + 1)(x)
        assert y.device == x.device and "triton" in millstream.explain(double, x).text
        equal(y + 0, 2 * np.arange(128) + 1)

    def test_a_mosaic_kernel(self):
        if not jax.devices()[0].compute_capability.startswith("9."):
            pytest.skip("needs Hopper")
        from jax.experimental.pallas import mosaic_gpu

        def kernel(source, result):
            result[...] = source[...] + 1

        x = jnp.arange(256.0)
        with fallbacks(1):
            y = jax.jit(mosaic_gpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype)))(
                x
            )
        equal(y, x + 1)

    def test_a_donation_leaves_alone_what_shares_the_memory(self):
        x = jnp.arange(128.0) + 0
        twin = jax.device_put(x, may_alias=False)
        equal(jax.jit(double, donate_argnums=0)(x), 2 * np.arange(128))
        equal(twin + 0, np.arange(128))

    def test_donated_arrays_are_updated_in_place(self):
        def step(state, by):
            return [double(state[0]), state[1] + by, state[2].reshape(2, -1).T.ravel()]

        state, by = [jnp.arange(128.0) + at for at in range(3)], jnp.ones(128)
        want = [np.array(it) for it in state]
        addresses = {it.unsafe_buffer_pointer() for it in state}
        for _ in range(4):
            old, state = state, jax.jit(step, donate_argnums=0)(state, by)
            want = [2 * want[0], want[1] + 1, want[2].reshape(2, -1).T.ravel()]
            assert all(it.is_deleted() for it in old)
            assert {it.unsafe_buffer_pointer() for it in state} == addresses
        equal(jnp.stack(state), want)

    def test_a_donation_that_serves_for_another_shape(self):
        step = jax.jit(lambda x: double(x).reshape(8, 16), donate_argnums=0)
        results = [step(jnp.full(128, at)) for at in range(5)]
        equal(jnp.stack(results)[:, 3, 3], 2 * np.arange(5))

    def test_references_and_ordered_callbacks(self):
        total, seen = jax.new_ref(jnp.zeros(16)), []

        @jax.jit
        def add(x):
            total[...] += double(x)
            jax.debug.callback(seen.append, x[0], ordered=True)

        for at in range(3):
            add(jnp.full(16, at + 1.0))
        gc.collect()
        jax.effects_barrier()
        assert seen == [1, 2, 3]
        equal(total[...], np.full(16, 12))

    @pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "float8_e4m3fn", "complex64"])
    def test_any_type_and_keys(self, dtype):
        inputs = jnp.arange(6).astype(dtype), jnp.zeros((0, 3), dtype), jax.random.key(1)
        _, *kept, key = jax.jit(lambda x, *rest: (double(x), *rest))(jnp.ones(16), *inputs)
        for got, want in zip(kept, inputs, strict=False):
            equal(got.astype("complex64"), want.astype("complex64"))
        assert key == inputs[-1]

    def test_offloading(self):
        x = jnp.arange(1000.0)
        host = x.sharding.with_memory_kind("pinned_host")
        options = {"out_shardings": host, "donate_argnums": 0}
        step = jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1, **options)
        with fallbacks(2):
            y = step(step(jax.device_put(x, host)))
        assert y.sharding == host
        equal(y, np.arange(1000) + 2)


@pytest.mark.parametrize("shape", [(512, 256, 384), (130, 1001, 77)])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("int8", "int32"),
        ("int8", "int8"),
        ("float8_e4m3fn", "float32"),
        ("float8_e5m2", "bfloat16"),
    ],
)
def test_8_bit_products(shape, dtype, result):
    def products(a, b):
        options = {"preferred_element_type": result}
        return jnp.dot(a, b, **options), jnp.einsum("km,kn->nm", a.T + a.T[::-1], b, **options)

    rows, depth, columns = shape
    inputs = (30 * normal(0, rows, depth)).astype(dtype), normal(1, depth, columns).astype(dtype)
    matches_stock(products, *inputs, tol=1e-2 if result == "bfloat16" else 1e-3)
