"""TensorFlow and Keras cases for kinds of fault that users have reported in other back ends.

Each also passes on the stock CPU. Tolerances assume no TF32.
"""

import gc
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_checks import normal


def f64(x):
    return np.asarray(x).astype(np.float64)


def close(got, want, tol=1e-4):
    got, want = f64(got), f64(want)
    assert got.shape == want.shape
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol * np.abs(want).max())


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def windows(x, kh, kw):
    """NHWC -> (N, H', W', C, kh, kw) patches in float64."""
    return np.lib.stride_tricks.sliding_window_view(f64(x), (kh, kw), axis=(1, 2))


def resident_mib():
    if not os.path.exists("/proc/self/statm"):
        pytest.skip("needs /proc to read resident memory")
    gc.collect()
    with open("/proc/self/statm") as f:
        return int(f.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_dense_relu_survives_fusion():
    """Wrong result: a fused matmul + bias + ReLU loses its activation in graph mode."""
    x, w, b = normal(0, 19, 70), normal(1, 70, 33), normal(2, 33)
    want = np.maximum(f64(x) @ f64(w) + b, 0)
    wv, bv = tf.Variable(w), tf.Variable(b)
    close(tf.function(lambda t: tf.nn.relu(tf.nn.bias_add(t @ wv, bv)))(x), want)
    model = keras.Sequential([keras.Input((70,)), keras.layers.Dense(33, activation="relu")])
    model.set_weights([w, b])
    close(model.predict(x, verbose=0), want)


def test_stateful_random_ops_advance():
    """Wrong result: successive random draws come out identical."""
    for op, mean, std in [(tf.random.uniform, 0.5, 12**-0.5), (tf.random.normal, 0.0, 1.0)]:
        traced = tf.function(lambda op=op: op([4096]))
        draws = np.stack([op([4096]) for _ in range(3)] + [traced() for _ in range(3)])
        assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.12
        assert abs(draws.mean() - mean) < 0.05 * std and abs(draws.std() / std - 1) < 0.05


def test_dropout_mask_changes_between_calls():
    """Wrong result: dropout in training mode reuses one mask."""
    layer, ones = keras.layers.Dropout(0.25), tf.ones([64, 64])
    traced = tf.function(lambda: layer(ones, training=True))
    outs = [layer(ones, training=True).numpy() for _ in range(3)] + [
        traced().numpy() for _ in range(3)
    ]
    assert len({o.tobytes() for o in outs}) == 6
    for o in outs:
        assert abs((o == 0).mean() - 0.25) < 0.05
        np.testing.assert_allclose(o[o != 0], 4 / 3, rtol=1e-6)


def test_top_k_with_large_k():
    """Wrong result: top_k returns zeros beyond a small k."""
    x = np.random.default_rng(0).permutation(3 * 700).reshape(3, 700).astype(np.float32) + 1
    for k in (16, 17, 300):
        values, indices = tf.math.top_k(x, k)
        np.testing.assert_array_equal(indices, np.argsort(-x)[:, :k])
        np.testing.assert_array_equal(values, -np.sort(-x)[:, :k])


def test_conv_with_more_than_65536_filters():
    """Wrong result: the output channel index wraps at 16 bits."""
    x, w = normal(0, 1, 3, 2), normal(1, 2, 2, 66000)
    close(tf.nn.conv1d(x, w, 1, "VALID"), f64(x[:, :-1]) @ w[0] + f64(x[:, 1:]) @ w[1])


def test_variable_updates_are_ordered_with_compute():
    """Wrong result: a variable is read while an earlier asynchronous write is in flight."""
    a = np.linalg.qr(f64(normal(0, 128, 128)))[0].astype(np.float32)
    v, total = tf.Variable(normal(1, 128, 128)), tf.Variable(tf.zeros([128, 128]))
    ref, ref_total, before = f64(v), np.zeros((128, 128)), v.read_value()
    for _ in range(60):
        v.assign(tf.matmul(a, v))
        total.assign_add(tf.square(v))
        ref = a @ ref
        ref_total += ref**2
    close(tf.sqrt(total), np.sqrt(ref_total))
    np.testing.assert_array_equal(before, normal(1, 128, 128))


def test_fused_adam_kernel():
    """Crash: the fused Adam update aborts the process."""
    for shape in [(), (1,), (7, 5)]:
        w, m, v = (
            tf.Variable(tf.ones(shape)),
            tf.Variable(tf.zeros(shape)),
            tf.Variable(tf.zeros(shape)),
        )
        rw, rm, rv = np.ones(shape), 0.0, 0.0
        for t in range(1, 5):
            g = normal(t, *shape)
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle,
                m=m.handle,
                v=v.handle,
                beta1_power=0.8**t,
                beta2_power=0.95**t,
                lr=0.1,
                beta1=0.8,
                beta2=0.95,
                epsilon=1e-6,
                grad=g,
            )
            rm, rv = 0.8 * rm + 0.2 * f64(g), 0.95 * rv + 0.05 * f64(g) ** 2
            rw = rw - 0.1 * np.sqrt(1 - 0.95**t) / (1 - 0.8**t) * rm / (np.sqrt(rv) + 1e-6)
        close(w, rw)


def test_empty_tensors():
    """Crash: a zero-length dimension brings a kernel down."""
    assert tf.raw_ops.Empty(shape=[4, 0, 2], dtype=tf.float32, init=True).numpy().shape == (4, 0, 2)
    e = tf.zeros([0, 3])
    assert tf.nn.relu(e + 1).numpy().shape == (0, 3)
    np.testing.assert_array_equal(tf.reduce_sum(e, 0), np.zeros(3))
    np.testing.assert_array_equal(tf.matmul(e, e, transpose_a=True), np.zeros((3, 3)))
    np.testing.assert_array_equal(tf.concat([e, tf.ones([2, 3]), e], 0), np.ones((2, 3)))


def test_stateless_integer_uniform():
    """Missing op: seeded integer sampling with bounds raises."""
    for dtype in (tf.int32, tf.int64):

        def draw(dtype=dtype):
            return tf.random.stateless_uniform(
                [500], [11, 4], tf.constant(-7, dtype), tf.constant(30, dtype), dtype
            )

        with tf.device("/CPU:0"):
            want = draw()
        np.testing.assert_array_equal(draw(), want)
        assert want.numpy().min() >= -7 and want.numpy().max() < 30


def test_augmentation_layers():
    """Missing op: Keras image augmentation layers raise."""
    x = np.broadcast_to(normal(0, 1, 9, 9, 2), (48, 9, 9, 2)).copy()
    out = keras.layers.RandomFlip("horizontal", seed=1)(x, training=True).numpy()
    flipped = (out == x[:, :, ::-1]).all((1, 2, 3))
    assert (flipped | (out == x).all((1, 2, 3))).all() and 0 < flipped.sum() < 48
    half_turn = keras.layers.RandomRotation((0.5, 0.5), seed=1)(x, training=True)
    close(half_turn, x[:, ::-1, ::-1])


def test_assign_into_variable_slice():
    """Missing op: assigning to part of a variable cannot be placed."""
    want = normal(0, 5, 6)
    v = tf.Variable(want.copy())
    v[2, 4].assign(9.0)
    v[::2, 1:3].assign(tf.fill([3, 2], -1.0))
    want[2, 4], want[::2, 1:3] = 9, -1
    np.testing.assert_array_equal(v, want)


def test_default_lstm_layer():
    """Missing op: the stock LSTM layer selects a vendor-only kernel."""
    x, layer = normal(0, 3, 11, 4), keras.layers.LSTM(5)
    layer.build(x.shape)
    wx, wh, b = normal(1, 4, 20) / 2, normal(2, 5, 20) / 2, normal(3, 20)
    layer.set_weights([wx, wh, b])
    h = c = np.zeros((3, 5))
    for t in range(11):
        i, f, g, o = np.split(f64(x[:, t]) @ wx + h @ wh + b, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
    close(layer(x), h)
    close(tf.function(layer)(x), h)


def test_gradient_through_tensor_array_loop():
    """Missing op: the gradient of a recurrent loop needs list-valued (variant) kernels."""
    x = normal(0, 6, 3)

    @tf.function
    def grad(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            src = tf.TensorArray(tf.float32, 6, element_shape=[3]).unstack(x)
            used, unused, h = (
                tf.TensorArray(tf.float32, 6),
                tf.TensorArray(tf.float32, 6),
                tf.zeros([3]),
            )
            for t in tf.range(6):
                h = 0.5 * h + src.read(t)
                used, unused = used.write(t, h), unused.write(t, -h)
            loss = tf.reduce_sum(used.stack() ** 2) / 2
        return tape.gradient(loss, x), unused.stack()

    decay = np.tril(0.5 ** np.subtract.outer(np.arange(6.0), np.arange(6.0)))
    g, side = grad(tf.constant(x))
    close(g, decay.T @ decay @ x)
    close(side, -decay @ x)


def test_grouped_convolution_and_filter_gradient():
    """Missing op: grouped convolution, or its filter gradient, is absent."""
    x, w = normal(0, 2, 6, 7, 6), normal(1, 3, 2, 3, 4)
    layer = keras.layers.Conv2D(4, (3, 2), groups=2, use_bias=False)
    layer.build(x.shape)
    layer.set_weights([w])
    with tf.GradientTape() as tape:
        y = layer(x)
        loss = tf.reduce_sum(y**2) / 2
    p = windows(x, 3, 2).reshape(2, 4, 6, 2, 3, 3, 2)
    want = np.einsum("nhwgcij,ijcgo->nhwgo", p, w.reshape(3, 2, 3, 2, 2))
    close(y, want.reshape(2, 4, 6, 4))
    close(
        tape.gradient(loss, layer.kernel),
        np.einsum("nhwgcij,nhwgo->ijcgo", p, want).reshape(w.shape),
    )


def test_half_precision_conv_bias_relu():
    """Missing dtype: the graph optimiser fuses a float16 convolution that has no kernel."""
    x, w, b = (
        a.astype(np.float16) for a in (normal(0, 2, 6, 9, 3), normal(1, 2, 2, 3, 5), normal(2, 5))
    )
    fn = tf.function(
        lambda t: tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(t, w, [1, 1, 2, 1], "VALID"), b))
    )
    got = fn(x)
    assert got.dtype == tf.float16
    close(
        got,
        np.maximum(np.einsum("nhwcij,ijco->nhwo", windows(x, 2, 2)[:, :, ::2], f64(w)) + b, 0),
        5e-3,
    )


def test_adam_under_fit_with_default_settings():
    """XLA error: fit with Adam compiles for a platform that the device does not register."""
    x, y, w = normal(0, 16, 5), normal(1, 16, 1), normal(2, 5, 1)
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([w])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(x, y, batch_size=16, epochs=5, shuffle=False, verbose=0)
    w, m, v = f64(w), 0.0, 0.0
    for t in range(1, 6):
        g = x.T @ (x @ w - y) / 8
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - 0.05 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)
    close(model.get_weights()[0], w)


def test_explicit_jit_compile():
    """XLA error: a function that asks for jit_compile=True cannot run on the device."""
    x, v = normal(0, 8, 8), tf.Variable(normal(1, 8, 8))
    step = tf.function(lambda t: v.assign_add(tf.tanh(t @ v)), jit_compile=True)
    want = f64(v) + np.tanh(x @ f64(v))
    close(step(x), want)
    close(v, want)


def test_random_shuffle_step_does_not_leak():
    """Leak: a step that sorts random keys and gathers by them grows the process."""
    x = tf.constant(normal(0, 16, 64, 64))  # 256 KiB: one copy lost per step would be 150 MiB

    @tf.function
    def shuffle():
        return tf.gather(x, tf.argsort(tf.random.uniform([16, 64])), batch_dims=1)

    for _ in range(100):
        shuffle().numpy()
    before = resident_mib()
    for _ in range(600):
        out = shuffle().numpy()
    assert resident_mib() - before < 32
    np.testing.assert_array_equal(np.sort(out, 1), np.sort(x, 1))


def test_out_of_memory_is_a_recoverable_error():
    """Out of memory: a request too large for the device gives an unrelated internal error."""
    keep = tf.Variable([1.0, 2.0])
    with pytest.raises((tf.errors.ResourceExhaustedError, MemoryError)):
        tf.fill([2**16] * 3, 1.5).numpy()  # 1 PiB: beyond the address space, so nothing is touched
    np.testing.assert_array_equal(keep * 2, [2, 4])
