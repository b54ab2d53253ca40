"""Times batch-1 layers on the CPU: prepared, as plain calls, and in ONNX Runtime."""

import argparse
import math
import os
import subprocess
import timeit

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

# M, K and N; or the image's side, the input and output channels, the window and the stride.
LAYERS = [
    (1, 512, 512),
    (1, 1024, 1024),
    (1, 2048, 1000),
    (1, 4096, 4096),
    (16, 768, 3072),
    (128, 768, 768),
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (28, 128, 128, 3, 1),
    (14, 256, 256, 3, 1),
    (14, 1024, 256, 1, 1),
    (7, 512, 512, 3, 1),
]


def onnx_seconds(layer: tuple[int, ...], threads: int) -> float:
    """Images are NCHW, as ONNX has them, and the weights are constants that it may pack."""
    shapes: tuple[tuple[int, ...], ...]
    if len(layer) == 3:
        m, k, n = layer
        shapes = (m, k), (n, k), (n,)
        node = helper.make_node("Gemm", ["x", "w", "b"], ["sums"], transB=1)
    else:
        side, inputs, outputs, size, stride = layer
        shapes = (1, inputs, side, side), (outputs, inputs, size, size), (outputs,)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
        node = helper.make_node("Conv", ["x", "w", "b"], ["sums"], None, None, None, None, **window)
    x, w, b = (np.random.default_rng(0).random(shape, np.float32) - 0.5 for shape in shapes)
    graph = helper.make_graph(
        [node, helper.make_node("Relu", ["sums"], ["y"])],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w, "w"), numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    y = onnxruntime.OrtValue.ortvalue_from_numpy(session.run(None, {"x": x})[0])
    binding.bind_ortvalue_output("y", y)
    timer = timeit.Timer(lambda: session.run_with_iobinding(binding))
    count = math.ceil(0.01 / timer.timeit(1))
    return min(timer.repeat(7, count)) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timer", default="target/release/examples/prepared_speed")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    settings = {"MILLSTREAM_DEVICE": "cpu", "MILLSTREAM_THREADS": str(arguments.threads)}
    print(f"{'µs':32}{'prepared':>10}{'call':>10}{'ONNX RT':>10}")
    for layer in LAYERS:
        line = " ".join(map(str, layer))
        own = subprocess.check_output(
            [arguments.timer], input=line, text=True, env=os.environ | settings
        )
        seconds = [*map(float, own.split()), onnx_seconds(layer, arguments.threads)]
        name = ("gemm " if len(layer) == 3 else "convolution ") + line
        print(f"{name:32}" + "".join(f"{each * 1e6:10.1f}" for each in seconds), flush=True)


if __name__ == "__main__":
    main()
