name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
          rust-toolchain: stable
      - name: Install
        run: python -m pip install dist/*.whl jax
      - name: Run generated code on the CPU
        env:
          MILLSTREAM_DEVICE: cpu
        run: |
          millstream devices
          millstream run --check crates/wgpu/tests/schedules/products.mill
          python examples/mnist_forward.py
      - name: Run shaders, where the runner has a Metal or Direct3D adapter
        env:
          MILLSTREAM_DEVICE: wgpu
        run: |
          if millstream devices | grep '^wgpu:0'; then
            millstream run --check crates/wgpu/tests/schedules/products.mill
            millstream run --check crates/wgpu/tests/schedules/softmax.mill
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error
