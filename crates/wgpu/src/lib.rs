//! The Vulkan, Metal and Direct3D 12 back end.
