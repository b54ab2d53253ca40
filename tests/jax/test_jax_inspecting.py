"""`millstream.explain`, the command under Python, and the commands in docs/inspecting.md."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import millstream
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def shell(script, folder):
    """Runs a script in which `python` and `millstream` are those under test."""
    names = 'python() { "$0" "$@"; }; millstream() { python -m millstream "$@"; }\n'
    command = ["bash", "-e", "-c", names + script, sys.executable]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def layer(x, w):
    return jax.nn.gelu(x @ w, approximate=False)


def test_explain_names_the_ops_and_shows_their_lines():
    arguments = np.ones((8, 16), np.float32), np.ones((16, 32), np.float32)
    report = millstream.explain(layer, *arguments)
    assert re.search(r"op: \S*dot_general at \S*test_jax_inspecting\.py:\d+", str(report))
    assert "return jax.nn.gelu(x @ w, approximate=False)" in report.html
    assert report._repr_html_().count("<") == 2
    assert jax.jit(layer)(*arguments)[0, 0] == 16


def test_the_command_reads_stablehlo_text(tmp_path):
    x = np.arange(4, dtype=np.float32)
    double = jax.jit(lambda x: 2 * x)
    (tmp_path / "double.mlir").write_text(double.lower(x).as_text())
    np.save(tmp_path / "x.npy", x)
    shell("millstream run double.mlir x.npy --output .", tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "result-0.npy"), double(x))


@pytest.mark.idle
def test_the_walk_through_runs(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/inspecting.md").read_text(), re.DOTALL)
    output = shell("".join(blocks), tmp_path)
    for expected in ["conv_general_dilated at", "vfmadd", "fmla", "interpreter agrees", "GFLOP/s"]:
        assert expected in output
