"""What the CPU's routines allocate counts against the limit, and a refusal is an error."""

import sys

import pytest

pytestmark = [
    pytest.mark.idle,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

# Each call's operands and results fit in 100 MiB, and its tables or its work then do not.
PRELUDE = """
import jax, jax.numpy as jnp, millstream, resource, time
from millstream.jax_plugin import linalg
linalg.platform_rules = {"cpu": {}, "cuda": {}}  # No call is left to a library.
CALLS = [
    (jnp.fft.fft, [4_000_037], "c8"),
    (jnp.fft.fft, [3 << 21], "c8"),
    (jnp.linalg.svd, [2500, 2500], "f4"),
    (jnp.linalg.eigh, [3000, 3000], "f4"),
    (jnp.linalg.eig, [2000, 2000], "f4"),
    (jnp.argsort, [6_000_000], "u4"),
]

def status(name):
    return next(int(it.split()[1]) << 10 for it in open("/proc/self/status") if it.startswith(name))

def small():
    for call, shape, dtype in CALLS:
        jax.block_until_ready(call(jnp.ones([64] * len(shape), dtype)))

def large():
    for call, shape, dtype in CALLS:
        try:
            jax.block_until_ready(call(jnp.ones(shape, dtype)))
        except jax.errors.JaxRuntimeError as error:
            print("out of memory" in str(error).lower() or error)
        jax.clear_caches()

small()
"""
SETTINGS = {"MILLSTREAM_DEVICE": "cpu", "MILLSTREAM_THREADS": "2"}


def test_routines_keep_to_the_limit(python):
    program = """
before = status("VmRSS")
large()
print(status("VmHWM") - before < 160 << 20)
small()
"""
    done = python(PRELUDE + program, MILLSTREAM_MEMORY="128M", **SETTINGS)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 7), done.stderr


def test_a_refusal_by_the_system_is_an_error(python):
    program = """
resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + (128 << 20),) * 2)
large()
small()
"""
    done = python(PRELUDE + program, **SETTINGS)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 6), done.stderr


def test_idle_tables_make_room_and_are_made_again(python):
    program = """
for length in [300_007, 300_017, 300_023, 300_043, 300_073, 300_007]:
    print(round(abs(complex(jnp.fft.fft(jnp.ones(length, "c8"))[0])) / length, 3) == 1)
deadline = time.monotonic() + 20
while millstream.stats()["bytes_in_use"] > 8 << 20 and time.monotonic() < deadline:
    time.sleep(0.1)
print(time.monotonic() < deadline)
"""
    done = python(PRELUDE + program, MILLSTREAM_MEMORY="128M", **SETTINGS)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 7), done.stderr
