//! The NVIDIA back end: PTX through the driver.
