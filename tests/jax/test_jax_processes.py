"""Forks, interrupts, exits and long runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import millstream
import numpy as np
import pytest

ENDLESS = """
import jax, os, signal, threading
# At exit, JAX's CUDA plugin waits for the card.
jax.config.update("jax_platforms", "millstream,cpu")
endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] >= 0, lambda x: x * x, x))
running = endless(jax.numpy.ones(1 << 18))
"""


@pytest.mark.idle
def test_exit_does_not_wait_for_work_in_flight(python):
    assert python(ENDLESS + "raise SystemExit(7)").returncode == 7


@pytest.mark.idle
def test_ctrl_c_interrupts_a_wait(python):
    # A shell's background jobs start with the signal ignored.
    interrupt = """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
"""
    assert "KeyboardInterrupt" in python(ENDLESS + interrupt + "running.block_until_ready()").stderr


@pytest.mark.idle
def test_a_forked_child_reads_results_and_runs_programs(python):
    program = """
import jax, os, numpy as np
square = jax.jit(lambda x: x @ x)
ready = square(np.ones((400, 400), np.float32)).block_until_ready()
if os.fork() == 0:
    print(*(int(np.asarray(x)[0, 0]) for x in (ready, square(ready))), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(program, MILLSTREAM_DEVICE="cpu").stdout.split() == ["400", "64000000"]


@pytest.mark.idle
@pytest.mark.parametrize("device", ["cpu", "cuda", "wgpu"])
def test_each_device_survives_passing_its_memory_limit(python, device):
    program = """
import jax
try:
    jax.numpy.arange(1 << 24).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error, jax.numpy.arange(4).sum(), sep="\\n")
"""
    child = python(program, MILLSTREAM_DEVICE=device, MILLSTREAM_MEMORY="8M")
    if device != "cpu" and "Unable to initialize backend" in child.stderr:
        pytest.skip(f"there is no {device} device")
    assert re.fullmatch(r"RESOURCE_EXHAUSTED.* 67108864 bytes.*\n6\n", child.stdout, re.DOTALL)


def test_memory_stays_flat_over_many_steps():
    step = jax.jit(lambda x: (x + 1, x.sum()))
    state, _ = step(np.zeros(1000, np.float32))
    state.block_until_ready()
    before = millstream.stats()
    for _ in range(5000):
        state, _ = step(state)
    state.block_until_ready()
    assert millstream.stats()["bytes_in_use"] <= before["bytes_in_use"]
    assert state[0] == 5001
    held = [stats["bytes_in_use"] + stats["bytes_pooled"] for stats in (before, millstream.stats())]
    assert held[1] - held[0] < 1 << 20


@pytest.mark.idle
def test_processes_share_a_cache_and_one_finds_it_full(python, tmp_path):
    program = """
import jax, resource, numpy as np
if {is_full}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(sum(int(jax.jit(lambda x: (x ** n).sum())(np.arange(3))) for n in range(2, 12)))
"""

    def run(is_full):
        settings = {"MILLSTREAM_CACHE": str(tmp_path), "MILLSTREAM_DEVICE": "cpu"}
        return python(program.format(is_full=is_full), **settings).stdout

    assert run(is_full=True) == "4102\n"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, [True, False, False])) == ["4102\n"] * 3
    names = [path.name for path in tmp_path.iterdir()]
    assert names and all(re.fullmatch(r"[0-9a-f]{32}\.millcode", name) for name in names)
