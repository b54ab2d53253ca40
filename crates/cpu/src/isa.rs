//! The instruction sets that code is generated for.

use millstream_compiler::target::{ByteProducts, Cpu, CpuFigures};
use millstream_runtime::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// x86-64-v3, which includes FMA and F16C.
    Avx2,
    /// x86-64-v4.
    Avx512,
    Neon,
}

impl Isa {
    pub const ALL: [Self; 3] = [Self::Avx512, Self::Avx2, Self::Neon];

    /// The widest that this machine runs.
    pub fn host() -> Result<Self> {
        Self::ALL.into_iter().find(|isa| isa.runs_here()).ok_or_else(|| {
            Error::Unavailable("millstream needs an x86-64 CPU with AVX2, or a 64-bit Arm".into())
        })
    }

    #[cfg(target_arch = "x86_64")]
    pub fn runs_here(self) -> bool {
        macro_rules! has {
            ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        let v3 = has!("avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe", "popcnt");
        match self {
            Self::Avx2 => v3,
            Self::Avx512 => v3 && has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
            Self::Neon => false,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn runs_here(self) -> bool {
        self == Self::Neon && cfg!(all(target_arch = "aarch64", target_endian = "little"))
    }

    /// What this machine adds to the instruction set.
    #[cfg(target_arch = "x86_64")]
    pub fn byte_products_here(self) -> ByteProducts {
        match self {
            Self::Avx2 if is_x86_feature_detected!("avxvnni") => ByteProducts::Mixed,
            Self::Avx512 if is_x86_feature_detected!("avx512vnni") => ByteProducts::Mixed,
            _ => ByteProducts::None,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn byte_products_here(self) -> ByteProducts {
        #[cfg(target_arch = "aarch64")]
        if self == Self::Neon && std::arch::is_aarch64_feature_detected!("dotprod") {
            return ByteProducts::Alike;
        }
        ByteProducts::None
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    /// A common processor with this instruction set.
    pub fn typical(self) -> Cpu {
        let (vector_bytes, vector_registers, l1_kib, l2_kib) = match self {
            Self::Avx2 => (32, 16, 32, 512),
            Self::Avx512 => (64, 32, 32, 1024),
            Self::Neon => (16, 32, 64, 1024),
        };
        Cpu {
            vector_bytes,
            vector_registers,
            cheap_masks: self == Self::Avx512,
            byte_products: ByteProducts::None,
            threads: 8,
            l1_bytes: l1_kib << 10,
            l2_bytes: l2_kib << 10,
            figures: CpuFigures::TYPICAL,
        }
    }

    /// Kernels call nothing, so one object format and calling convention serve every system.
    pub(crate) fn triple(self) -> &'static str {
        match self {
            Self::Avx2 | Self::Avx512 => "x86_64-unknown-linux-gnu",
            Self::Neon => "aarch64-unknown-linux-gnu",
        }
    }

    /// Only the kernels that multiply bytes ask for these, so all others run on any such processor.
    pub(crate) fn features_with_byte_products(self) -> String {
        let feature = match self {
            Self::Avx2 => "avxvnni",
            Self::Avx512 => "avx512vnni",
            Self::Neon => "dotprod",
        };
        format!("{},+{feature}", self.processor().1)
    }

    /// LLVM's names for the processor, and for the features to add to it.
    pub(crate) fn processor(self) -> (&'static str, &'static str) {
        match self {
            Self::Avx2 => ("x86-64-v3", "+fast-gather"),
            Self::Avx512 => ("x86-64-v4", "-prefer-256-bit"),
            // macOS and Windows keep x18 for themselves.
            Self::Neon => ("generic", "+neon,+reserve-x18"),
        }
    }
}
