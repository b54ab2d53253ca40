"""Keras models with other layers than those of models.py, and with awkward sizes."""

import keras
from keras import layers, ops
from models import Workload, application, on_images, on_tokens


def efficientnet(large: bool) -> Workload:
    return application(keras.applications.EfficientNetB0, *((224, 64) if large else (96, 8)))


def densenet(large: bool) -> Workload:
    return application(keras.applications.DenseNet121, *((224, 64) if large else (64, 8)))


def inception(large: bool) -> Workload:
    return application(keras.applications.InceptionV3, *((299, 64) if large else (107, 6)))


def convnext(large: bool) -> Workload:
    """Patches, 7x7 depthwise convolutions and layer norms."""
    side, width, batch = (224, 96, 64) if large else (96, 48, 10)
    image = keras.Input((side, side, 3))
    h = image
    for stage, patch in enumerate((4, 2, 2)):
        features = width << stage
        h = layers.LayerNormalization()(layers.Conv2D(features, patch, strides=patch)(h))
        for _ in range(2):
            n = layers.LayerNormalization()(layers.DepthwiseConv2D(7, padding="same")(h))
            h = h + layers.Dense(features)(layers.Dense(4 * features, activation="gelu")(n))
    logits = layers.Dense(100)(layers.GlobalAveragePooling2D()(h))
    return on_images(keras.Model(image, logits), batch)


def unet(large: bool) -> Workload:
    """Segmentation with transposed convolutions, group norms and skip connections."""
    side, width, batch = (256, 64, 16) if large else (72, 24, 6)

    def block(h: keras.KerasTensor, features: int) -> keras.KerasTensor:
        h = layers.GroupNormalization(8)(layers.Conv2D(features, 3, padding="same")(h))
        return layers.Activation("silu")(h)

    image = keras.Input((side, side, 3))
    h, skips = image, []
    for level in range(3):
        skips.append(block(h, width << level))
        h = layers.AveragePooling2D(2)(skips[-1])
    for level in reversed(range(3)):
        h = layers.Conv2DTranspose(width << level, 4 - level, strides=2, padding="same")(h)
        h = block(layers.Concatenate()([h, skips[level]]), width << level)
    return on_images(keras.Model(image, layers.Conv2D(5, 1)(h)), batch)


def wavenet(large: bool) -> Workload:
    """Gated, dilated, causal 1-D convolutions."""
    steps, width, batch = (8_000, 128, 16) if large else (1_000, 40, 6)
    tokens = keras.Input((steps,), dtype="int32")
    h = layers.Embedding(256, width)(tokens)
    for level in range(8):
        value, gate = (
            layers.Conv1D(width, 2, padding="causal", dilation_rate=2**level, activation=kind)(h)
            for kind in ("tanh", "sigmoid")
        )
        h = h + layers.Conv1D(width, 1)(value * gate)
    return on_tokens(keras.Model(tokens, layers.Dense(256)(h)), batch, 256)


def gru(large: bool) -> Workload:
    """A tagger that reads in both directions."""
    width, steps, batch = (512, 200, 64) if large else (100, 70, 24)
    model = keras.Sequential(
        [
            keras.Input((steps,), dtype="int32"),
            layers.Embedding(5_000, width),
            layers.Bidirectional(layers.GRU(width, return_sequences=True, dtype="float32")),
            layers.Dense(17),
        ]
    )
    return on_tokens(model, batch, 5_000)


def llama(large: bool) -> Workload:
    """A decoder with RMS norms, grouped queries and gated feed-forward layers."""
    depth, width, steps, batch = (12, 1_152, 1_024, 8) if large else (3, 288, 200, 3)
    tokens = keras.Input((steps,), dtype="int32")
    h = layers.Embedding(4_099, width)(tokens)
    for _ in range(depth):
        n = layers.RMSNormalization()(h)
        attention = layers.GroupQueryAttention(48, width // 48, width // 144, use_bias=False)
        h = h + attention(n, n, use_causal_mask=True)
        n = layers.RMSNormalization()(h)
        gate, value = (layers.Dense(8 * width // 3, use_bias=False)(n) for _ in range(2))
        h = h + layers.Dense(width, use_bias=False)(ops.silu(gate) * value)
    logits = layers.Dense(4_099)(layers.RMSNormalization()(h))
    return on_tokens(keras.Model(tokens, logits), batch, 4_099)


def recommender(large: bool) -> Workload:
    """Embeddings of many fields, their pairwise products, and a tower."""
    rows, fields, batch = (1_000_000, 26, 8_192) if large else (50_000, 13, 1_000)
    ids = keras.Input((fields,), dtype="int32")
    vectors = layers.Embedding(rows, 24)(ids)
    pairs = layers.Dot(axes=2)([vectors, vectors])
    h = layers.Concatenate()([layers.Flatten()(vectors), layers.Flatten()(pairs)])
    for width in (300, 150):
        h = layers.Dropout(0.1)(layers.Dense(width, activation="relu")(h))
    return on_tokens(keras.Model(ids, layers.Dense(2)(h)), batch, rows)


def channels_first(large: bool) -> Workload:
    """A small VGG with its channels before its rows, as models ported from PyTorch have them."""
    side, batch = (128, 128) if large else (36, 30)
    model = keras.Sequential([keras.Input((3, side, side))])
    for features, pools in ((32, False), (32, True), (64, False), (64, True)):
        model.add(layers.Conv2D(features, 3, padding="same", data_format="channels_first"))
        model.add(layers.BatchNormalization(axis=1))
        model.add(layers.LeakyReLU())
        if pools:
            model.add(layers.MaxPooling2D(data_format="channels_first"))
    model.add(layers.GlobalAveragePooling2D(data_format="channels_first"))
    model.add(layers.Dense(10))
    return on_images(model, batch)


MODELS = {
    f.__name__: f
    for f in (
        efficientnet,
        densenet,
        inception,
        convnext,
        unet,
        wavenet,
        gru,
        llama,
        recommender,
        channels_first,
    )
}
