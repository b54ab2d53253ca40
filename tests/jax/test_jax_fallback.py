"""Programs that millstream cannot compile, which stock JAX runs for it."""

import gc

import jax
import jax.numpy as jnp
import millstream
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout
from jax.extend import xla
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_checks import close, equal, normal

pytestmark = pytest.mark.skipif("jax.device_count() < 2", reason="needs several devices")


def by_rows(devices):
    return NamedSharding(Mesh(devices, ("rows",)), PartitionSpec("rows"))


@custom_partitioning
def running_sums(x):
    return jnp.cumsum(x, 1)


running_sums.def_partition(
    lambda mesh, operands, _: (
        mesh,
        running_sums.fun,
        operands[0].sharding,
        (operands[0].sharding,),
    ),
    sharding_rule="i j -> i j",
)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1]])
def test_the_results_are_on_these_devices_and_each_call_is_counted(order):
    sharding, x = by_rows([jax.devices()[at] for at in order]), normal(0, 8, 8)
    function = jax.jit(lambda x: (running_sums(x), jnp.linalg.svd(x, compute_uv=False)))
    before = millstream.stats()["fallbacks"]
    for _ in range(3):
        sums, values = function(jax.device_put(x, sharding))
        assert sums.sharding.is_equivalent_to(sharding, 2)
        close(sums + 1, x.cumsum(1) + 1)
        close(values, np.linalg.svd(x, compute_uv=False))
    assert millstream.stats()["fallbacks"] == before + 3


def test_callbacks_keys_and_donation():
    seen = []

    def step(x, key):
        jax.debug.callback(seen.append, x.sum())
        return running_sums(x), jax.random.fold_in(key, 1)

    x, key = jax.device_put(np.ones((4, 2)), by_rows(jax.devices())), jax.random.key(0)
    sums, folded = jax.jit(step, donate_argnums=0).lower(x, key).compile()(x, key)
    jax.effects_barrier()
    assert seen == [8] and folded == jax.random.fold_in(key, 1)
    equal(sums, [[1, 2]] * 4)


def test_groups_of_devices_that_differ_in_size_also_serialized():
    total = jax.pmap(lambda x: jax.lax.psum(x, "i", axis_index_groups=[[0], [1, 2, 3]]), "i")
    equal(total(jnp.arange(4)), [0, 6, 6, 6])
    saved = serialize_executable.serialize(total.lower(np.arange(4)).compile())
    equal(serialize_executable.deserialize_and_load(*saved)(np.arange(4)), [0, 6, 6, 6])


def test_explain_says_why():
    x = jax.device_put(np.ones((4, 2)), by_rows(jax.devices())) + 1
    assert "stock JAX" in (text := millstream.explain(running_sums, x).text)
    assert "CustomSPMDPartitioning" in text


def test_the_text_of_a_sharded_program_has_its_collectives():
    x = jax.device_put(np.ones(8), by_rows(jax.devices()))
    compiled = jax.jit(lambda x: x.sum()).lower(x).compile()
    before = millstream.stats()["fallbacks"]
    gc.collect()
    assert "all-reduce" in compiled.as_text()
    assert compiled(x) == 8 and millstream.stats()["fallbacks"] == before


def test_a_partitioned_callback_gets_each_shard():
    seen, x = [], jax.device_put(np.arange(8), by_rows(jax.devices()))
    jax.jit(lambda x: jax.debug.callback(seen.append, x, partitioned=True))(x + 0)
    jax.effects_barrier()
    assert sorted(part.tolist() for part in seen) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_layouts_are_kept():
    columns, x = Format(Layout((1, 0)), by_rows(jax.devices())), normal(0, 8, 6)
    sums = jax.jit(running_sums, out_shardings=columns)(jax.device_put(x, columns))
    assert sums.format.layout.major_to_minor == (1, 0)
    close(sums + 1, x.cumsum(1) + 1)


def test_a_programs_own_hlo_pass_is_run():
    seen, x = [], jax.device_put(normal(0, 5))
    xla.register_hlo_module_transformation(seen.append, name="watch")
    try:
        result = jax.jit(lambda x: jnp.sin(x) + 3)(x)
        assert "HLO passes" in millstream.explain(jnp.sin, x).text
    finally:
        assert xla.clear_hlo_module_transformation("watch")
    before = millstream.stats()["fallbacks"]
    close(result, jax.jit(lambda x: 3 + jnp.sin(x))(x))
    assert len(seen) == 1 and result.device == x.device
    assert millstream.stats()["fallbacks"] == before


def test_ordered_callbacks_keep_their_order():
    def note(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return x + 1

    seen = []
    x = jax.jit(note)(jnp.int32(0))
    xla.register_hlo_module_transformation(lambda _: None, name="nothing")
    try:
        x = jax.jit(lambda x: note(note(x)))(x)
    finally:
        xla.clear_hlo_module_transformation("nothing")
    jax.jit(note)(x)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]
