"""Every test here must make millstream's device do some work, unless it is marked `idle`."""

import os

import jax
import millstream
import pytest

os.environ["KERAS_BACKEND"] = "jax"
# Both platforms, on a CPU, then have several devices.
jax.config.update("jax_num_cpu_devices", 4)
# The tolerances assume no TF32.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def runs_on_millstream(request):
    assert str(jax.devices()[0]) == "millstream:0"
    before = millstream.stats()["executions"]
    yield
    if not request.node.get_closest_marker("idle"):
        assert millstream.stats()["executions"] > before


@pytest.fixture
def own_factorisations(monkeypatch):
    """No call is left to LAPACK or cuSOLVER."""
    monkeypatch.setattr("millstream.jax_plugin.linalg.platform_rules", {"cpu": {}, "cuda": {}})
