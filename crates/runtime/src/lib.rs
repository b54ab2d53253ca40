//! Devices, buffers, streams, events, executables and the kernel cache.
