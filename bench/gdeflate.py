"""Times GDeflate decoding on each device, and nvCOMP's on the same tiles. It needs PyTorch."""

import argparse
import ctypes
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

TILE = 1 << 16
BYTES = 512 * TILE
RUNS = 4


class Options(ctypes.Structure):
    """nvcompBatchedGdeflateDecompressOpts_t, whose default is all zeros."""

    _fields_ = [("words", ctypes.c_int * 16)]


def samples() -> dict[str, bytes]:
    rng = np.random.default_rng(0)
    text = bytearray()
    for path in Path(sysconfig.get_path("purelib"), "torch").rglob("*.py"):
        text += path.read_bytes()
    weights = rng.standard_normal(BYTES // 2, np.float32) * np.float32(0.02)
    return {
        "text": np.resize(np.frombuffer(text, np.uint8), BYTES).tobytes(),
        "bf16 weights": weights.view(np.uint16)[1::2].tobytes(),
        "f32 weights": weights.tobytes()[:BYTES],
        "zeros": bytes(BYTES),
        "noise": rng.bytes(BYTES),
    }


def nvcomp_speed(library: ctypes.CDLL, stream: bytes, data: bytes, copies: int) -> float:
    tiles = BYTES // TILE
    starts = np.frombuffer(stream, np.uint32, tiles, 8).astype(np.int64)
    starts[0] = 0
    starts += 8 + 4 * tiles
    packed = torch.frombuffer(bytearray(stream), dtype=torch.uint8).cuda().repeat(copies)
    output = torch.ones(copies * BYTES, dtype=torch.uint8, device="cuda")
    count = tiles * copies
    columns = [
        packed.data_ptr() + np.add.outer(np.arange(copies) * len(stream), starts).ravel(),
        np.tile(np.diff(starts, append=len(stream)), copies),
        np.full(count, TILE),
        np.zeros(count, np.int64),
        output.data_ptr() + np.arange(count) * TILE,
        np.zeros(count, np.int64),
    ]
    table = torch.from_numpy(np.stack(columns)).cuda()
    sources, sizes, room, actual, targets, statuses = (ctypes.c_void_p(x.data_ptr()) for x in table)
    size, chunks, temporary = ctypes.c_size_t, ctypes.c_size_t(count), ctypes.c_size_t()
    failed = library.nvcompBatchedGdeflateDecompressGetTempSize(
        chunks, size(TILE), Options(), ctypes.byref(temporary), size(count * TILE), None
    )
    scratch = torch.empty(temporary.value + 1, dtype=torch.uint8, device="cuda")
    memory = ctypes.c_void_p(scratch.data_ptr()), temporary
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        failed |= library.nvcompBatchedGdeflateDecompressAsync(
            sources, sizes, room, actual, chunks, *memory, targets, Options(), statuses, None
        )
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    if failed or output[-BYTES:].cpu().numpy().tobytes() != data:
        raise RuntimeError(f"nvCOMP decoded wrongly, with status {failed}")
    return count * TILE / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timer", default="target/release/examples/gdeflate_speed")
    parser.add_argument("--nvcomp", help="the path of libnvcomp.so.6")
    parser.add_argument("--copies", type=int, default=16, help="streams of 32 MiB in one call")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        files = samples()
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        command = [str(Path(arguments.timer).resolve()), str(arguments.copies), *files]
        lines = subprocess.check_output(command, cwd=folder, text=True).splitlines()
        rows = [line.split("\t") for line in lines]
        for name, data in files.items():
            stream = Path(folder, f"{name}.gdeflate").read_bytes()
            speeds = {device: float(speed) for file, device, speed in rows if file == name}
            if arguments.nvcomp:
                library = ctypes.CDLL(arguments.nvcomp)
                speeds["nvCOMP"] = nvcomp_speed(library, stream, data, arguments.copies)
            figures = "  ".join(f"{who} {speed / 1e9:7.1f}" for who, speed in speeds.items())
            print(f"{name:13} {len(stream) / BYTES:6.1%} of its size  GB/s: {figures}", flush=True)


if __name__ == "__main__":
    main()
