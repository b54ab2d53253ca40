"""Trains a Keras model on the workers that TF_CONFIG names, or alone if it is not set.

Start it once on each host. Prints the rows that this worker saw, its device, and the final weights.
"""

import json
import os
from typing import Any

import numpy as np
import tensorflow as tf

os.environ["KERAS_BACKEND"] = "tensorflow"
import keras

BATCH = 32

strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras.utils.set_random_seed(0)
with strategy.scope():
    layers = [keras.Input((8,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(1)]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.01)
    optimizer.build(model.trainable_variables)


def train(x: Any, y: Any) -> Any:
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(x) - y) ** 2) / BATCH
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return tf.shape(x)[0]


@tf.function
def step(batch: Any) -> Any:
    return strategy.run(train, batch)


inputs = np.random.default_rng(0).standard_normal((10 * BATCH, 8), np.float32)
dataset = tf.data.Dataset.from_tensor_slices((inputs, np.sin(inputs).sum(1, keepdims=True)))
rows = sum(
    int(step(each)) for each in strategy.experimental_distribute_dataset(dataset.batch(BATCH))
)
weights = np.concatenate([each.ravel() for each in model.get_weights()])
device = strategy.extended.worker_devices[0]
print(json.dumps({"rows": rows, "device": device, "weights": weights.tolist()}))
