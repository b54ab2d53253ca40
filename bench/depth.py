"""The transformer at two depths, to show how compile time and memory grow."""

from functools import partial

from models import transformer

MODELS = {"shallow": transformer, "deep": partial(transformer, times_as_deep=10)}
