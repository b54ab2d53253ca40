"""What the tests of both frameworks share."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def python():
    """Runs a program in a new interpreter, with these environment variables."""

    def run(program, **settings):
        command, environment = [sys.executable, "-c", program], {**os.environ, **settings}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run
