//! A table for each kind of machine. They are fixed, so a snapshot changes only with the compiler.

use millstream_compiler::Target;
use millstream_compiler::target::{Cpu, Figures, Gpu, Machine, Matrices, TensorCores};

const AVX2: Cpu = Cpu {
    vector_bytes: 32,
    vector_registers: 16,
    cheap_masks: false,
    byte_products: millstream_compiler::target::ByteProducts::None,
    threads: 8,
    l1_bytes: 32 << 10,
    l2_bytes: 512 << 10,
    figures: millstream_compiler::target::CpuFigures::TYPICAL,
};

const PORTABLE: Gpu = Gpu {
    multiprocessors: 16,
    subgroup: Some(32),
    max_threads: 1024,
    shared_bytes: 32 << 10,
    max_buffers: 27,
    tensor_cores: None,
    watchdog_trips: Some(256),
    data_dependent_barriers: true,
    wide_atomics: false,
    matrices: None,
    fast_functions: false,
    allocation_bytes: Some(1 << 32),
    figures: Figures::PORTABLE,
};

const HOPPER: Gpu = Gpu {
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    max_buffers: 400,
    tensor_cores: Some(TensorCores::Asynchronous),
    watchdog_trips: None,
    wide_atomics: true,
    fast_functions: true,
    allocation_bytes: None,
    figures: Figures::CUDA,
    ..PORTABLE
};

pub fn targets() -> [(&'static str, Target); 7] {
    let wide = Cpu { vector_registers: 32, l2_bytes: 1 << 20, ..AVX2 };
    let tensor_cores = Some(TensorCores::Synchronous);
    let matrices = Some(Matrices { size: 16, threads: 32, bfloat16: true });
    [
        ("avx2", Machine::Cpu(AVX2)),
        ("avx512", Machine::Cpu(Cpu { vector_bytes: 64, cheap_masks: true, ..wide })),
        ("neon", Machine::Cpu(Cpu { vector_bytes: 16, l1_bytes: 64 << 10, ..wide })),
        ("sm_90", Machine::Gpu(HOPPER)),
        (
            "sm_80",
            Machine::Gpu(Gpu {
                multiprocessors: 108,
                shared_bytes: 163 << 10,
                tensor_cores,
                ..HOPPER
            }),
        ),
        (
            "vulkan",
            Machine::Gpu(Gpu {
                multiprocessors: 132,
                shared_bytes: 48 << 10,
                matrices,
                ..PORTABLE
            }),
        ),
        ("wgsl", Machine::Gpu(PORTABLE)),
    ]
    .map(|(name, machine)| (name, Target { machine, libraries: None }))
}
