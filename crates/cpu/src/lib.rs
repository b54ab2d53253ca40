//! The CPU back end: LLVM at run time.
