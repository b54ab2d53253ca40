//! What this machine's processor and memory are like.

use std::path::Path;

use millstream_compiler::target::Cpu;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::Isa;

pub(crate) fn machine(isa: Isa, threads: usize) -> Cpu {
    let typical = isa.typical();
    Cpu {
        threads,
        byte_products: isa.byte_products_here(),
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

/// The memory that this process may fill, which is less than the machine's in a container or a job.
pub(crate) fn memory_bytes() -> usize {
    let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(wanted);
    if system.total_memory() == 0 {
        return usize::MAX;
    }
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = group_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX);
    (limit.min(system.total_memory()) + system.total_swap()) as usize
}

/// The least limit of the control groups that a process is in, and of those above them. sysinfo reads
/// only the topmost, and Slurm and systemd set theirs further down.
fn group_limit(mount: &Path, groups: &str) -> Option<u64> {
    let least = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit = |group: &Path| {
            std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).min()
    };
    groups.lines().filter_map(least).min()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_of_nested_groups_holds() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slurm/memory.max", "9000\n"),
            ("slurm/job/memory.max", "4000\n"),
            ("slurm/job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "8000\n"),
            ("memory/unit/memory.limit_in_bytes", "3000\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let limit = |groups| group_limit(mount.path(), groups);
        assert_eq!(limit("0::/slurm/job/step\n"), Some(4000));
        assert_eq!(limit("5:cpu:/slurm\n4:memory:/unit\n0::/\n"), Some(3000));
        // A container has its own group mounted as the topmost.
        assert_eq!(limit("4:memory:/docker/1f\n"), Some(8000));
        assert_eq!(limit("0::/\n"), None);
    }
}
