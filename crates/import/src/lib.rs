//! Readers for VHLO bytecode and HLO protos.
