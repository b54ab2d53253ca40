"""A program that is being tuned behaves as one that is not."""

import pytest

pytestmark = pytest.mark.idle

STEP = """
import jax, millstream, numpy as np, os
calls = []
def layers(x, w):
    jax.debug.callback(lambda: calls.append(None))
    return jax.numpy.tanh(jax.numpy.tanh(x @ w)[:, :96] @ w[:96])
step = jax.jit(layers, donate_argnums=0)
random = np.random.default_rng(0)
start = random.standard_normal((200, 128), np.float32)
w = jax.device_put(random.standard_normal((128, 128), np.float32) / 8)
def run():
    return np.asarray(step(jax.numpy.array(start), w)).tobytes()
first = run()
assert millstream.stats()["tuning"] == 1
"""
EAGER = {"MILLSTREAM_TUNING": "eager", "MILLSTREAM_LIBRARIES": "off", "MILLSTREAM_CACHE": "off"}


def test_results_and_callbacks_are_only_the_callers(python):
    program = """
runs = 1
while millstream.stats()["tuning"]:
    assert run() == first
    runs += 1
assert run() == first
jax.effects_barrier()
print(len(calls) - runs)
"""
    child = python(STEP + program, **EAGER)
    assert child.stdout == "1\n", child.stderr


@pytest.mark.parametrize("runs", [4, 12, 60])
def test_a_process_may_exit_at_any_point(python, runs):
    child = python(STEP + f"for _ in range({runs}): run()\nraise SystemExit(7)", **EAGER)
    assert child.returncode == 7, child.stderr


def test_a_child_that_is_forked_at_any_point_can_run(python):
    program = """
statuses, total = set(), jax.jit(lambda x: x.sum() / x.size + 6)
total(np.ones((64, 64), np.float32))
while millstream.stats()["tuning"]:
    run()
    if os.fork() == 0:
        os._exit(int(total(np.ones((64, 64), np.float32))))
    statuses.add(os.waitstatus_to_exitcode(os.wait()[1]))
print(statuses)
"""
    child = python(STEP + program, MILLSTREAM_DEVICE="cpu", **EAGER)
    assert child.stdout == "{7}\n", child.stderr
