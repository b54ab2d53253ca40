"""Keras must use TensorFlow here, and TensorFlow must have millstream's device."""

import os

import pytest

os.environ["KERAS_BACKEND"] = "tensorflow"


def pytest_addoption(parser):
    parser.addoption("--all-types", action="store_true", help="compare each op in every type")
    parser.addoption("--headers", action="store_true", help="compile TensorFlow's headers")


@pytest.fixture(autouse=True, scope="session")
def has_device():
    import tensorflow as tf

    assert tf.config.list_physical_devices("MILL")
