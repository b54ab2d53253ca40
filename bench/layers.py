"""Times the Rust stream API's layers and transforms beside PyTorch's, in f32 with channels last.

    python bench/layers.py PROGRAM [cpu|cuda] [FILTER...]

PROGRAM is the `speed` example of the millstream crate.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

# Convolutions: batch, side, inputs, outputs, filter size, stride, groups.
# Pooling and norms: batch, side, channels. LSTMs: steps, batch, size. FFTs: batch, lengths.
CASES = [
    "conv 8 56 64 64 3 1 1",
    "conv 8 14 256 1024 1 1 1",
    "conv 8 112 3 32 7 2 1",
    "conv 8 28 192 192 3 1 192",
    "conv_bias_relu 8 28 128 128 3 1 1",
    "conv_data 8 28 128 128 3 1 1",
    "conv_data 8 28 128 256 3 2 1",
    "conv_filter 8 28 128 128 3 1 1",
    "max_pool 8 56 64",
    "max_pool_backward 8 56 64",
    "avg_pool 8 56 64",
    "batch_norm 8 56 64",
    "batch_norm_backward 8 56 64",
    "lstm 50 16 256",
    "lstm_train 50 16 256",
    "fft 256 1024",
    "fft 64 1009",
    "fft 4 256 256",
    "rfft 256 4096",
]
GPU_BATCH_FACTOR = 8


def images(*shape: int) -> torch.Tensor:
    return torch.rand(shape).contiguous(memory_format=torch.channels_last)


def gradient(y: torch.Tensor, *inputs: torch.Tensor) -> Callable[[], object]:
    dy = torch.rand_like(y)
    return lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)


def convolution(name: str, sizes: list[int]) -> Callable[[], object]:
    batch, side, inputs, outputs, size, stride, groups = sizes
    x = images(batch, inputs, side, side).requires_grad_(name == "conv_data")
    weights = images(outputs, inputs // groups, size, size).requires_grad_(name == "conv_filter")
    bias = torch.rand(outputs) if name == "conv_bias_relu" else None

    def forward() -> torch.Tensor:
        y = functional.conv2d(x, weights, bias, stride, size // 2, groups=groups)
        return y if bias is None else y.relu_()

    if name in ("conv_data", "conv_filter"):
        return gradient(forward(), x if x.requires_grad else weights)
    return forward


def pooling_or_norm(name: str, sizes: list[int]) -> Callable[[], object]:
    batch, side, channels = sizes
    is_backward = name.endswith("_backward")
    x = images(batch, channels, side, side).requires_grad_(is_backward)
    layer = {
        "max_pool": torch.nn.MaxPool2d(3, 2, 1),
        "avg_pool": torch.nn.AvgPool2d(3, 2, 1),
        "batch_norm": torch.nn.BatchNorm2d(channels, track_running_stats=False),
    }[name.removesuffix("_backward")].requires_grad_(is_backward)
    return gradient(layer(x), x, *layer.parameters()) if is_backward else lambda: layer(x)


def lstm(name: str, sizes: list[int]) -> Callable[[], object]:
    trains = name == "lstm_train"
    layer = torch.nn.LSTM(sizes[2], sizes[2]).requires_grad_(trains)
    x, dy = torch.rand(sizes, requires_grad=trains), torch.rand(sizes)
    if trains:
        return lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], dy)
    return torch.no_grad()(lambda: layer(x))


def transform(name: str, sizes: list[int]) -> Callable[[], object]:
    x = torch.rand(sizes, dtype=torch.complex64 if name == "fft" else torch.float32)
    function = torch.fft.fftn if name == "fft" else torch.fft.rfftn
    return lambda: function(x, dim=tuple(range(1, len(sizes))))


def seconds(call: Callable[[], object], device: str) -> float:
    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    count = 1 + int(0.008 / min(timed(1) for _ in range(5)))
    return min(timed(count) for _ in range(5))


def main(program: str, device: str = "cpu", *filters: str) -> None:
    torch.set_default_device(device)
    torch.backends.cudnn.benchmark = True
    builders = {"conv": convolution, "lstm": lstm, "fft": transform, "rfft": transform}
    cases = []
    for case in CASES:
        name, *words = case.split()
        sizes = [int(word) for word in words]
        sizes[name.startswith("lstm")] *= GPU_BATCH_FACTOR if device == "cuda" else 1
        if not filters or any(part in case for part in filters):
            cases.append((name, sizes, " ".join(map(str, [name, *sizes]))))
    command = [program, "layers", *(label for _, _, label in cases)]
    ours = subprocess.check_output(command, env=os.environ | {"MILLSTREAM_DEVICE": device}).split()
    print(f"{'':38}{'millstream':>14}{'PyTorch':>14}{'speed':>8}")
    ratios = []
    for (name, sizes, label), own in zip(cases, map(float, ours), strict=True):
        other = seconds(builders.get(name.split("_")[0], pooling_or_norm)(name, sizes), device)
        ratios.append(other / own)
        print(f"{label:38}{own * 1e6:11.1f} µs{other * 1e6:11.1f} µs{ratios[-1]:7.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
