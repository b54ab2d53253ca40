//! What this machine's processor and memory are like.

use millstream_compiler::target::Cpu;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::Isa;

pub(crate) fn machine(isa: Isa, threads: usize) -> Cpu {
    let typical = isa.typical();
    Cpu {
        threads,
        l1_bytes: processor::data_cache_bytes(1).unwrap_or(typical.l1_bytes),
        l2_bytes: processor::data_cache_bytes(2).unwrap_or(typical.l2_bytes),
        ..typical
    }
}

pub(crate) fn description(isa: Isa, threads: usize) -> String {
    let plural = if threads == 1 { "" } else { "s" };
    let brand = processor::brand().unwrap_or_else(|| "CPU".into());
    format!("{brand}, {}, {threads} thread{plural}", isa.name())
}

/// The memory that this process may fill, which is less than the machine's in a container.
pub(crate) fn memory_bytes() -> usize {
    let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(wanted);
    if system.total_memory() == 0 {
        return usize::MAX;
    }
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (memory + system.total_swap()) as usize
}

#[cfg(target_arch = "x86_64")]
mod processor {
    use raw_cpuid::{CacheType, CpuId};

    pub fn brand() -> Option<String> {
        Some(CpuId::new().get_processor_brand_string()?.as_str().trim().into())
    }

    pub fn data_cache_bytes(level: u8) -> Option<usize> {
        let mut caches = CpuId::new().get_cache_parameters()?;
        let cache = caches
            .find(|cache| cache.level() == level && cache.cache_type() != CacheType::Instruction)?;
        let lines = cache.associativity() * cache.physical_line_partitions() * cache.sets();
        Some(lines * cache.coherency_line_size())
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod processor {
    pub fn brand() -> Option<String> {
        None
    }

    pub fn data_cache_bytes(_level: u8) -> Option<usize> {
        None
    }
}
