"""Tells millstream's devices from JAX's own, whose platforms they report."""

from typing import Any

# What it is registered as.
PLATFORM = "millstream"
CPU = "cpu"
# JAX's own NVIDIA devices are registered and lowered as the first, and report the second.
CUDA = "cuda"
GPU = "gpu"


def is_ours(client: Any) -> bool:
    return client is not None and PLATFORM in client.platform_version


def passes_for_cpu(client: Any) -> bool:
    return is_ours(client) and client.platform == CPU


def passes_for_cuda(client: Any) -> bool:
    return is_ours(client) and client.platform == GPU


def stock_platform(client: Any) -> str:
    """The name under which JAX has the devices that this client's pass for, and their rules."""
    return CUDA if client.platform == GPU else CPU
