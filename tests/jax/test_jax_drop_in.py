"""What programs do beside computing: exchange arrays, export, profile and name devices."""

import gc
import itertools
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax.experimental import pallas, serialize_executable
from jax.experimental.layout import Format, Layout
from jax.experimental.sparse.linalg import spsolve
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_checks import close, equal, matches_stock, normal
from millstream import _native

passes_for_a_cpu = pytest.mark.skipif(
    "jax.default_backend() != 'cpu'", reason="see test_jax_cuda.py"
)
in_host_memory = pytest.mark.skipif(not _native.uses_host_memory(), reason="a GPU")


@passes_for_a_cpu
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"device": "cpu", "copy": False}])
def test_dlpack_export(options):
    equal(np.from_dlpack(jnp.arange(3.0) + 1, **options), [1, 2, 3])


@passes_for_a_cpu
@pytest.mark.parametrize("is_placed", [False, True])
def test_dlpack_import_lands_on_this_device(is_placed):
    device = jax.devices()[0]
    room = normal(0, 80)
    rows = room[-room.ctypes.data % 64 // 4 :][:64].reshape(4, 16)
    for source in (rows, rows.T, rows.ravel()[1:], rows.ravel()[4:], rows[:0]):
        x = jnp.from_dlpack(source, device=device if is_placed else None)
        assert x.device == device
        equal(x + 1, source + 1)


@passes_for_a_cpu
def test_dlpack_leaves_a_stock_array_where_it_is():
    stock = jax.devices("cpu")[0]
    assert jnp.from_dlpack(jax.device_put(jnp.ones(3) + 1, stock)).device == stock


@in_host_memory
@pytest.mark.parametrize("size", [3, 100_000])
def test_dlpack_shares_memory_both_ways(size):
    x = jnp.arange(float(size)) + 1
    exported = np.from_dlpack(x)
    assert exported.ctypes.data == x.unsafe_buffer_pointer()
    assert jnp.from_dlpack(x, copy=False).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    jax.jit(jnp.negative, donate_argnums=0)(x).block_until_ready()
    equal(exported, np.arange(size) + 1)


@pytest.mark.idle
def test_an_export_outlives_its_deleted_array(python):
    program = """
import gc, jax
x = jax.numpy.arange(3.0) + 1
capsule = x.__dlpack__()
x.delete()
others = [jax.numpy.ones(3) + 1 for _ in range(9)]
del capsule, x
gc.collect()
print(sum(others))"""
    assert python(program).stdout == "[18. 18. 18.]\n"


@passes_for_a_cpu
def test_code_that_asks_for_the_platform():
    def double(source, result):
        result[...] = 2 * source[...]

    x = jnp.arange(3.0)
    equal(
        pallas.pallas_call(double, out_shape=x, interpret=jax.default_backend() == "cpu")(x),
        [0, 2, 4],
    )
    close(jax.jit(lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.cos))(x), np.sin(x))


def test_a_rule_that_calls_back_can_be_used_twice():
    def solve(x):
        return spsolve(x + 1, jnp.arange(3), jnp.arange(4), x)

    x = np.arange(3, dtype=np.float32)
    close(jax.jit(lambda x: solve(x) + solve(2 * x))(x), x / (x + 1) + 2 * x / (2 * x + 1))


def test_gamma_draws_and_their_gradient_are_not_a_loop_over_elements():
    def gradient(shapes):
        return jax.grad(lambda a: jax.random.gamma(jax.random.key(0), a).sum())(shapes)

    shapes = np.linspace(0.5, 3, 123, dtype=np.float32).reshape(3, 41)
    matches_stock(gradient, shapes, tol=1e-3)
    assert "length=123" not in str(jax.make_jaxpr(gradient)(shapes))


@passes_for_a_cpu
def test_an_export_is_stock_jaxs_and_runs_here():
    function = jax.jit(lambda a: jnp.linalg.eigvalsh(jax.nn.gelu(a, approximate=False)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 3"), np.float32)
    exported = jax.export.export(function)(shape)
    assert exported.platforms == ("cpu",) and "lapack_ssyevd" in exported.mlir_module()
    x = normal(0, 2, 3, 3)
    close(exported.call(x), function(x))
    close(jax.export.export(jax.jit(jnp.sin), platforms=["cuda", "cpu"])(x).call(x), np.sin(x))


@passes_for_a_cpu
@pytest.mark.parametrize("unit", [0, 1j])
def test_an_exports_calls_to_lapack_become_ops(unit):
    def factorise(a, tall):
        linalg, square = jax.lax.linalg, a @ a.mT.conj() + jnp.eye(5)
        solves = [
            linalg.triangular_solve(
                square + a, a, left_side=x, lower=y, transpose_a=z, conjugate_a=x, unit_diagonal=z
            )
            for x, y, z in itertools.product([False, True], repeat=3)
        ]
        vectors, values = linalg.eigh(square + a, lower=False, symmetrize_input=False)
        # The signs of vectors are open.
        svds = [jax.tree.map(abs, linalg.svd(it, full_matrices=it is a)) for it in (a, tall)]
        spectra = abs(vectors), values, svds, linalg.svd(tall, compute_uv=False)
        banded = linalg.tridiagonal_solve(a[:, 0], a[:, 1] + 3, a[:, 2], a)
        return linalg.cholesky(square), linalg.lu(tall), linalg.qr(tall), solves, spectra, banded

    inputs = [normal(0, 32, rows, 5) + unit * normal(1, 32, rows, 5) for rows in (5, 7)]
    call = jax.export.export(jax.jit(factorise))(*inputs).call
    matches_stock(call, *inputs, tol=1e-3)
    assert "call the host" not in millstream.explain(call, *inputs).text


@passes_for_a_cpu
@pytest.mark.parametrize("shape", [(2, 2), (7, 7), (3, 30, 30)])
def test_spectra_have_stock_jaxs_signs_and_order(shape):
    def spectra(a):
        covariance, mean = a @ a.mT + jnp.eye(shape[-1]), a[..., 0]
        draw = partial(jax.random.multivariate_normal, jax.random.key(0), mean, covariance)
        linalg = jnp.linalg
        return linalg.eigh(a), linalg.svd(a), linalg.eig(a), draw(method="svd"), draw(method="eigh")

    matches_stock(spectra, normal(0, *shape), tol=1e-3)


@passes_for_a_cpu
@pytest.mark.parametrize("values", [jnp.linalg.eigvalsh, jnp.linalg.svdvals])
def test_values_alone_need_no_lapack(values):
    matches_stock(values, a := normal(0, 7, 7))
    assert "call the host" not in millstream.explain(values, a).text


def test_the_default_platforms_name_finds_the_default_devices():
    name = jax.default_backend()
    assert type(name) is str
    assert jax.devices(name) == jax.local_devices(backend=name) == jax.devices()
    assert (jax.device_put(1.0, jax.devices(name)[0]) + 1).device == jax.devices()[0]
    assert jax.devices()[0] not in jax.devices("cpu") + jax.local_devices(backend="cpu")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)])
@pytest.mark.parametrize("count", [1, 4])
def test_layouts_that_a_program_asks_for(order, count):
    sharding = NamedSharding(Mesh(jax.devices()[:count], ("rows",)), PartitionSpec("rows"))
    asked, x = Format(Layout(order), sharding), normal(0, 8, 3, 5)
    before = millstream.stats()["fallbacks"]
    placed = jax.device_put(x, asked)
    doubled = jax.jit(lambda x: 2 * x, out_shardings=asked, donate_argnums=0)(placed + 0)
    assert placed.format.layout.major_to_minor == doubled.format.layout.major_to_minor == order
    equal(placed, x)
    equal(doubled, 2 * x)
    equal(doubled - placed, x)
    equal(jax.device_put(doubled, jax.devices()[-1]), 2 * x)
    assert millstream.stats()["fallbacks"] == before


@in_host_memory
def test_dlpack_shows_a_layout():
    x = normal(0, 3, 5)
    shared = np.from_dlpack(jax.device_put(x, Format(Layout((1, 0)), jnp.ones(1).sharding)))
    assert shared.flags.f_contiguous
    equal(shared, x)


@passes_for_a_cpu
def test_callbacks_run_on_the_calling_thread():
    threads = []
    note = jax.jit(lambda x: jax.debug.callback(lambda _: threads.append(threading.get_ident()), x))
    note(jnp.ones((500, 500)) @ jnp.ones((500, 500)))
    assert threads == [threading.get_ident()]


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_kinds_of_memory(kind):
    x = jnp.arange(3.0) + 1
    on_host = x.sharding.with_memory_kind(kind)
    for moved in (jax.device_put(x, on_host), jax.jit(lambda x: x, out_shardings=on_host)(x)):
        assert moved.sharding.memory_kind == kind
        equal(jax.device_put(moved, x.sharding) + 1, [2, 3, 4])


def test_sharded_arrays_move_to_and_from_the_stock_devices():
    count, x = jax.device_count(), normal(0, 8, 3)
    ours, stock = (
        NamedSharding(Mesh(jax.devices(platform)[:count], ("rows",)), PartitionSpec("rows"))
        for platform in ("millstream", "cpu")
    )
    there = jax.device_put(jax.device_put(x, ours) + 1, stock) + 1
    back = jax.device_put(there, ours) + 1
    assert (there.devices(), back.devices()) == (stock.device_set, ours.device_set)
    close(back, x + 3)


@passes_for_a_cpu
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_call_may_mix_these_devices_with_the_stock_ones(is_sharded):
    def place(platform):
        devices = jax.devices(platform)[: jax.device_count()]
        rows = NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows"))
        return jax.device_put(np.arange(4), rows if is_sharded else devices[0])

    ours, stock = place("millstream"), place("cpu")
    to_stock = jax.jit(jnp.add, out_shardings=stock.sharding)
    ahead = [jax.jit(jnp.add).lower(each, each).compile() for each in (ours, stock)]
    for _ in range(3):
        with jax.transfer_guard_device_to_device("disallow"):
            totals = [stock + ours, ours + stock, ahead[0](ours, stock)]
            on_stock = [to_stock(ours, ours), ahead[1](ours, stock)]
        for total, like in [
            *zip(totals, [ours] * 3, strict=True),
            *zip(on_stock, [stock] * 2, strict=True),
        ]:
            assert total.devices() == like.devices()
            equal(total, [0, 2, 4, 6])


@pytest.mark.skipif("not _native.uses_host_memory()", reason="a GPU has a kind of its own")
def test_an_array_on_a_mesh_of_stock_devices_fits_this_mesh():
    stock = jax.make_mesh((1,), ("x",), devices=jax.devices("cpu"))
    x = jax.device_put(np.ones(4), NamedSharding(stock, PartitionSpec("x")))
    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        equal(2 * x + 1, [3] * 4)


def test_an_executable_has_an_hlo_module():
    compiled = jax.jit(jnp.sin).lower(jnp.ones(4)).compile()
    (module,) = compiled.runtime_executable().hlo_modules()
    assert module.name == "jit_sin" and "sine" in module.to_string()


@pytest.mark.idle
@pytest.mark.parametrize("platforms", ["cpu", "millstream,cpu"])
def test_devices_that_really_differ_are_still_refused(python, platforms):
    program = "import jax; a, b = (jax.device_put(1, it) for it in jax.devices('cpu')); a + b"
    child = python(program, JAX_PLATFORMS=platforms, JAX_NUM_CPU_DEVICES="2")
    assert "ValueError: Received incompatible devices" in child.stderr


@pytest.mark.idle
@passes_for_a_cpu
def test_a_callback_may_wait_for_other_threads_programs(python):
    child = python("""import jax, numpy as np
from concurrent.futures import ThreadPoolExecutor
scale = jax.device_put(np.float32(2), jax.devices()[0])
def host(x):
    return np.stack(list(ThreadPoolExecutor(2).map(lambda row: np.asarray(row * scale), x)))
print(jax.jit(lambda x: jax.pure_callback(host, x, x))(jax.numpy.ones((2, 1))).sum())""")
    assert child.stdout == "4.0\n", child.stderr


@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_dead_function_lets_go_of_its_constants(is_ahead):
    def fit():
        data = normal(0, 1000)
        function = jax.jit(lambda w: ((data - w) ** 2).mean())
        (function.lower(1.0).compile() if is_ahead else function)(1.0)
        return weakref.ref(data)

    data = fit()
    gc.collect()
    assert data() is None


def test_costs_text_and_memory_profile():
    function, x = jax.jit(lambda a: a @ a), jnp.ones((64, 64))
    lowered = function.lower(x)
    compiled = lowered.compile()
    assert lowered.cost_analysis()["flops"] == compiled.cost_analysis()["flops"] == 2 * 64**3
    assert "f32[64,64]" in compiled.as_text()
    assert jax.profiler.device_memory_profile()


@pytest.mark.idle
@pytest.mark.parametrize("first", ["jax", "millstream.jax_plugin"])
def test_the_text_of_the_first_program_of_a_process(python, first):
    child = python(f"import {first}, jax; print(jax.jit(abs).lower(1.0).compile().as_text())")
    assert "abs(" in child.stdout, child.stderr


def test_a_trace_has_the_kernels(tmp_path):
    function, x = jax.jit(lambda a: jnp.tanh(a @ a)), jnp.ones((256, 256))
    function(x).block_until_ready()
    with jax.profiler.trace(tmp_path):
        function(x).block_until_ready()
    (path,) = tmp_path.glob("**/*.xplane.pb")
    lines = [
        it for plane in jax.profiler.ProfileData.from_file(str(path)).planes for it in plane.lines
    ]
    (event,) = (
        it
        for line in lines
        if line.name == "millstream:0"
        for it in line.events
        if "tanh" in it.name
    )
    assert 0 <= event.start_ns < 60e9 and 0 < event.duration_ns < 60e9


@passes_for_a_cpu
def test_a_callbacks_error_is_raised_once():
    def refuse(_):
        raise ValueError("not today")

    with pytest.raises(jax.errors.JaxRuntimeError, match="not today"):
        jax.jit(lambda x: jax.pure_callback(refuse, x, x))(jnp.ones(3))
    jax.effects_barrier()


@pytest.mark.idle
def test_the_compilation_cache_keeps_the_devices_apart(python, tmp_path):
    program = """import jax, numpy as np
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for device in (jax.devices()[0], jax.devices("cpu")[0]):
    x = jax.jit(jax.numpy.sqrt)(jax.device_put(np.float32(4), device))
    print(x, x.device)"""
    for _ in range(2):
        child = python(program, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        assert child.stdout == "2.0 millstream:0\n2.0 cpu:0\n" and "Warning" not in child.stderr


@pytest.mark.idle
def test_it_is_silent_when_another_platform_is_named(python):
    child = python("import jax; print(jax.numpy.ones(1).device)", JAX_PLATFORM_NAME="cpu")
    assert child.stdout == "cpu:0\n" and "millstream: using" not in child.stderr


def test_keras_spreads_a_model_over_these_devices():
    import keras

    with keras.distribution.DataParallel().scope():
        assert keras.Variable(np.ones(3)).value.devices() == set(jax.devices())
    with keras.device("millstream:0"):
        assert keras.ops.arange(3).device == jax.devices()[0]


@pytest.mark.parametrize("count", [1, 2])
def test_a_donation_that_no_result_can_use_is_declined(count):
    count = min(count, jax.device_count())

    def kept(platform):
        sharding = NamedSharding(
            Mesh(jax.devices(platform)[:count], ("rows",)), PartitionSpec("rows")
        )
        arrays = [jax.device_put(np.ones((8, 2), it), sharding) + 1 for it in ("f2", "f4", "i4")]
        jax.jit(lambda *x: sum(x).astype("u4"), donate_argnums=(0, 1, 2))(*arrays)
        return [not array.is_deleted() for array in arrays]

    with warnings.catch_warnings(action="ignore"):
        assert kept("millstream") == kept("cpu")


@pytest.mark.idle
def test_source_locations_name_the_program_alone():
    text = jax.jit(lambda x: jax.jit(jnp.sin)(x) + 1).lower(1.0).as_text(debug_info=True)
    assert __file__ in text and str(Path(millstream.__file__).parent) not in text


def test_an_executable_that_stock_jax_serialized_runs(python, tmp_path):
    program = f"""
import jax, pickle
from jax.experimental.serialize_executable import serialize
saved = serialize(jax.jit(jax.numpy.cumsum).lower(jax.numpy.ones(3)).compile())
pickle.dump(saved, open({str(tmp_path / "saved")!r}, "wb"))"""
    assert python(program, MILLSTREAM_DEVICE="off").returncode == 0
    saved = pickle.loads((tmp_path / "saved").read_bytes())
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    x = jnp.arange(3.0) + 1
    assert loaded(x).device == x.device
    equal(loaded(x), [1, 3, 6])


@in_host_memory
def test_a_thread_does_not_wait_for_the_program_of_another():
    count_down = jax.jit(lambda n: jax.lax.while_loop(lambda x: x[0] > 0, lambda x: x - 1, n))
    with ThreadPoolExecutor(1) as other:
        add = partial(other.submit, lambda: np.asarray(jnp.arange(3) + 1))
        add().result()
        running = count_down(jnp.full(1 << 16, 200_000))
        equal(add().result(), [1, 2, 3])
        assert not running.is_ready()
    equal(running[:2], [0, 0])
