"""StableHLO that JAX itself never emits, compiled from text for both devices."""

import jax
import pytest
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax_checks import close, normal
from jaxlib.xla_client import DeviceList

# Each takes %x of type X and %v of type V, and defines %r of type X.
X, V, S = "tensor<5x3xf32>", "tensor<3xf32>", "tensor<f32>"
NORM = "{epsilon = 0.01 : f32, feature_index = 1 : i64}"
BODIES = {
    "batch norms": f"""
        %t:3 = "stablehlo.batch_norm_training"(%x, %v, %v) {NORM}
            : ({X}, {V}, {V}) -> ({X}, {V}, {V})
        %s = stablehlo.sine %x : {X}
        %g:3 = "stablehlo.batch_norm_grad"(%x, %v, %t#1, %t#2, %s) {NORM}
            : ({X}, {V}, {V}, {V}, {X}) -> ({X}, {V}, {V})
        %y = stablehlo.add %g#0, %t#0 : {X}
        %r = "stablehlo.batch_norm_inference"(%y, %g#1, %g#2, %t#1, %t#2) {NORM}
            : ({X}, {V}, {V}, {V}, {V}) -> {X}""",
    "map": f"""
        %b = stablehlo.broadcast %v, sizes = [5] : ({V}) -> {X}
        %r = "stablehlo.map"(%x, %b) ({{ ^bb0(%p: {S}, %q: {S}):
            %c = stablehlo.constant dense<2.0> : {S}
            %m = stablehlo.multiply %p, %c : {S}
            %d = stablehlo.subtract %m, %q : {S}
            stablehlo.return %d : {S}
        }}) {{dimensions = array<i64: 0, 1>}} : ({X}, {X}) -> {X}""",
    "if, with a captured tuple": f"""
        %pair = stablehlo.tuple %v, %x : tuple<{V}, {X}>
        %square = stablehlo.dot %v, %v : ({V}, {V}) -> {S}
        %zero = stablehlo.constant dense<0.0> : {S}
        %holds = stablehlo.compare GT, %square, %zero : ({S}, {S}) -> tensor<i1>
        %r = "stablehlo.if"(%holds) ({{
            %e = stablehlo.get_tuple_element %pair[1] : (tuple<{V}, {X}>) -> {X}
            %n = stablehlo.negate %e : {X}
            stablehlo.return %n : {X}
        }}, {{ stablehlo.return %x : {X} }}) : (tensor<i1>) -> {X}""",
}


def run(text, platform, inputs):
    device = jax.devices(platform)[0]
    options = get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        executable = device.client.compile_and_load(module, DeviceList((device,)), options)
    return executable.execute(jax.device_put(inputs, device))[0]


@pytest.mark.parametrize("name", BODIES)
def test_program(name):
    text = f"func.func @main(%x: {X}, %v: {V}) -> {X} {{ {BODIES[name]} return %r : {X} }}"
    inputs = [normal(0, 5, 3), normal(1, 3)]
    close(run(text, "millstream", inputs), run(text, "cpu", inputs))


def nested_branches(depth):
    opening = '%r{} = "stablehlo.case"(%i) ({{ '
    closing = f" stablehlo.return %r{{}} : {X} }}}}) : (tensor<i32>) -> {X}"
    return (
        "%i = stablehlo.constant dense<0> : tensor<i32> "
        + "".join(map(opening.format, range(depth)))
        + f"%r{depth} = stablehlo.negate %x : {X}"
        + "".join(map(closing.format, range(depth, 0, -1)))
    )


@pytest.mark.idle
def test_input_past_a_limit_is_refused():
    def tuples(depth, parts):
        types = [f"!t{n + 1} = tuple<{', '.join([f'!t{n}'] * parts)}>" for n in range(depth)]
        header = f"func.func @main(%x: !t{depth}) -> !t{depth}"
        return "\n".join([f"!t0 = {S}", *types, f"{header} {{ return %x : !t{depth} }}"])

    branches = f"func.func @main(%x: {X}) -> {X} {{ {nested_branches(130)} return %r0 : {X} }}"
    for text, message in [
        (branches, "over 128 deep"),
        (tuples(130, 1), "over 128 deep"),
        (tuples(16, 2), "over 65536 parts"),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run(text, "millstream", [])
