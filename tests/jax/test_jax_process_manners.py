"""What the plugin owes the process round it: its memory, Ctrl-C, and its other accelerators."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.idle
linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc or the loader's path")
DEVICE = "import jax; print(jax.numpy.arange(3).device)"


@pytest.mark.parametrize("by_way_of", [jax.device_put, np.asarray])
def test_a_put_that_may_not_alias_copies(by_way_of):
    raw = np.zeros((1 << 20) + 64, np.uint8)
    host = raw[-raw.ctypes.data % 64 :][: 1 << 20].view(np.float32)
    places = [None, jax.devices()[0], jax.devices()[-1]]
    copies = [jax.device_put(by_way_of(host), place, may_alias=False) for place in places]
    jax.block_until_ready(copies)
    host[:] = 7
    assert not np.any(copies)


@pytest.mark.parametrize("hook", ["", "sys.addaudithook(lambda *event: None)"])
def test_ctrl_c_interrupts_a_conversion_to_numpy(python, hook):
    program = f"""
import jax, numpy, os, signal, sys, threading
{hook}
endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] >= 0, lambda x: x * x, x))
running = endless(jax.numpy.ones(1 << 18))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
numpy.asarray(running)
"""
    assert python(program, MILLSTREAM_DEVICE="cpu").stderr.endswith("KeyboardInterrupt\n")


def test_ctrl_c_interrupts_a_call_that_has_callbacks(python):
    program = """
import jax, os, signal
@jax.jit
def endless(x):
    jax.debug.callback(lambda: os.kill(os.getpid(), signal.SIGINT))
    return jax.lax.while_loop(lambda x: x[0] >= 0, lambda x: x * x, x)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    endless(jax.numpy.ones(1 << 18))
except KeyboardInterrupt:
    print(jax.numpy.arange(3).sum(), flush=True)
# At exit JAX waits for every program that has callbacks.
os._exit(0)
"""
    child = python(program, MILLSTREAM_DEVICE="cpu")
    assert child.stdout == "3\n", child.stderr


def test_a_conversion_ends_as_the_handler_of_a_signal_says(python):
    program = """
import jax, numpy, os, signal, threading, time
from jax.experimental.buffer_callback import buffer_callback
converting, handled = threading.Event(), threading.Event()
def stall(_, result, x):
    converting.wait()
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)
    is_handled = handled.wait(10)
    time.sleep(0.3)
    numpy.asarray(result)[...] = numpy.asarray(x) + is_handled
slow = jax.jit(lambda x: buffer_callback(stall, x)(x))
def handler(*_):
    handled.set()
    if raises:
        raise TimeoutError
for raises in (False, True):
    signal.signal(signal.SIGINT, handler)
    for convert in (numpy.asarray, float, jax.device_get):
        converting.clear()
        handled.clear()
        running = slow(numpy.float32(1))
        try:
            converting.set()
            print(convert(running), end=" ")
        except TimeoutError:
            print("late" if running.is_ready() else "raised", end=" ")
        running.block_until_ready()
"""
    child = python(program, MILLSTREAM_DEVICE="cpu")
    assert child.stdout == "2.0 " * 3 + "raised " * 3, child.stderr


def test_off_holds_whatever_the_other_settings_are(python):
    child = python(DEVICE, MILLSTREAM_DEVICE="off", MILLSTREAM_THREADS="many")
    assert child.returncode == 0 and "millstream" not in child.stdout + child.stderr


@linux
def test_idle_memory_goes_back_and_a_steady_loop_keeps_its_own(python):
    program = """
import jax, jax.numpy as jnp, resource, time
mib = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
large = jax.jit(lambda x: jax.lax.optimization_barrier(x + jnp.arange(25e6))[::-1])
scratch = jax.jit(lambda x: jnp.sort(x + jnp.arange(1e7))[0])
small = jax.jit(lambda x: x + jnp.arange(1e5))
for function in (large, scratch, small):
    function.lower(1.0).compile()
before = mib()
jax.block_until_ready([large(1.0), scratch(1.0), [small(1.0) for _ in range(300)]])
peak, deadline = mib(), time.monotonic() + 5
while mib() - before > 30 and time.monotonic() < deadline:
    small(1.0).block_until_ready()
    time.sleep(0.1)
print(peak - before, mib() - before)

start = faults()
large(1.0).block_until_ready()
first = faults()
for _ in range(10):
    time.sleep(0.1)
    large(1.0).block_until_ready()
print((faults() - first) / (first - start))
"""
    child = python(program, MILLSTREAM_DEVICE="cpu")
    held, kept, refaults = map(float, child.stdout.split() or pytest.fail(child.stderr))
    assert held > 200 and kept <= 30
    assert refaults < 1


def test_idle_memory_goes_back_while_other_work_never_stops(python):
    program = """
import jax, jax.numpy as jnp, millstream, time
pooled = lambda: millstream.stats()["bytes_pooled"] >> 20
step = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x))
last = step(jnp.ones(1 << 16))
jnp.ones(25_000_000).block_until_ready()
most, deadline = 0, time.monotonic() + 10
while (most < 90 or pooled() > 30) and time.monotonic() < deadline:
    most, earlier, last = max(most, pooled()), last, step(step(last))
    earlier.block_until_ready()
print(most >= 90, pooled() <= 30)
"""
    child = python(program, MILLSTREAM_DEVICE="cpu")
    assert child.stdout == "True True\n", child.stderr


OLD_CARD = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *out) { *out = VERSION; return 0; }
int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = 0; return 0; }
int cuDeviceGetName(char *out, int room, int card) { strcpy(out, "Tesla V100"); return 0; }
int cuDeviceGetAttribute(int *out, int which, int card) { *out = which == 75 ? 7 : 0; return 0; }
"""


def beside(folder, plugin):
    """Settings under which JAX has one more plugin, which registers nothing."""
    (folder / "jax_plugins").mkdir()
    (folder / "jax_plugins" / f"{plugin}.py").write_text("def initialize(): pass")
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


@linux
@pytest.mark.parametrize(("version", "why"), [(12020, "CUDA 12.2, and"), (12080, "7.0, and 7.5")])
def test_an_old_nvidia_card_is_not_passed_over_in_silence(python, tmp_path, version, why):
    build = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-xc", "-", "-o", "libcuda.so"]
    subprocess.run(build, input=OLD_CARD, text=True, cwd=tmp_path, check=True)
    settings = {"MILLSTREAM_DEVICE": "auto", "LD_LIBRARY_PATH": str(tmp_path)}

    child = python(DEVICE, JAX_PLATFORMS="millstream", **settings)
    assert child.stdout == "millstream:0\n"
    assert child.stderr.count("millstream: not using CUDA, as") == 1 and why in child.stderr

    child = python(DEVICE, **settings, **beside(tmp_path, "xla_cuda12"))
    assert child.stdout in ("cpu:0\n", "cuda:0\n")
    assert "millstream: not used, as" in child.stderr and why in child.stderr


@pytest.mark.parametrize(
    ("plugin", "device", "is_used"),
    [("xla_rocm7", "auto", False), ("xla_rocm7", "cpu", True), ("xla_cuda12", "auto", True)],
)
def test_only_an_accelerator_that_jax_may_have_comes_first(
    python, tmp_path, plugin, device, is_used
):
    settings = {"MILLSTREAM_DEVICE": device, "CUDA_VISIBLE_DEVICES": ""}
    child = python(DEVICE, **settings, **beside(tmp_path, plugin))
    assert child.returncode == 0 and (child.stdout == "millstream:0\n") == is_used
    assert (f"not used, as JAX has jax_plugins.{plugin}" in child.stderr) != is_used
