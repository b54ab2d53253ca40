"""An MNIST model's forward pass on one image. docs/inspecting.md follows it to machine code."""

import jax
import numpy as np


@jax.jit
def forward(image: jax.Array, filters: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
    layout = ("NHWC", "HWIO", "NHWC")
    features = jax.lax.conv_general_dilated(image, filters, (1, 1), "SAME", None, None, layout)
    score = image.reshape(1, 784) @ weights
    return jax.nn.relu(features), score


if __name__ == "__main__":
    random = np.random.default_rng(0)
    shapes = [(1, 28, 28, 1), (5, 5, 1, 32), (784, 1)]
    features, score = forward(*(random.standard_normal(shape, np.float32) for shape in shapes))
    print(features.shape, score)
