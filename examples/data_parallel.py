"""Trains one Keras model in several processes, each on its own part of every batch.

Start it with MPI's launcher, on one host or on several: `mpirun -n 2 python data_parallel.py`.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax

jax.distributed.initialize()

import keras  # noqa: E402
from keras import layers  # noqa: E402
from sklearn.datasets import load_digits  # noqa: E402

BATCH = 64
process, processes = jax.process_index(), jax.process_count()
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))

digits = load_digits()
whole_batches = len(digits.images) // BATCH * BATCH
own = slice(process, whole_batches, processes)
images, labels = (digits.images[own, ..., None] / 16).astype("float32"), digits.target[own]

# Every process must start from the same weights.
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(32, 3, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(10),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer="adam", loss=loss, metrics=["accuracy"])
history = model.fit(images, labels, batch_size=BATCH // processes, epochs=5, verbose=0).history

if process == 0:
    print(f"accuracy {history['accuracy'][-1]:.2%} on {jax.devices()}")
