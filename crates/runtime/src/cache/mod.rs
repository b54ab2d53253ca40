//! Compiled kernels, in memory and on disk, found by a hash of their IR.

mod disk;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use millstream_kernel::Kernel;
use rustc_hash::FxHashMap;

pub use disk::{DiskCache, DiskUsage};

use crate::fork::Lock;
use crate::{Result, Settings};

/// How many kernels stay loaded when no executable uses them.
const MAX_LOADED: usize = 4096;

/// A 128-bit hash. It is the same in every process of one build.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u128);

impl Key {
    pub fn of(value: impl Hash) -> Self {
        let mut bytes = Bytes(Vec::with_capacity(1024));
        value.hash(&mut bytes);
        Self(xxhash_rust::xxh3::xxh3_128(&bytes.0))
    }
}

/// Gathers the many small writes of a derived `Hash`, which are faster to hash at once.
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.0)
    }
}

/// One back end's kernels. `T` is a kernel that is ready to launch.
pub struct KernelCache<T> {
    loaded: Lock<Loaded<T>>,
    disk: Option<DiskCache>,
}

struct Loaded<T> {
    /// Each with the `clock` of its last use.
    kernels: FxHashMap<Key, (Arc<T>, u64)>,
    clock: u64,
}

impl<T> KernelCache<T> {
    /// `identity` is all that changes the code, apart from the kernel and millstream's own build:
    /// the device's features, and the version of its compiler or driver.
    pub fn new(settings: &Settings, identity: impl Hash) -> Self {
        Self {
            loaded: Lock::new(Loaded { kernels: FxHashMap::default(), clock: 0 }),
            disk: settings.cache.as_deref().and_then(|folder| DiskCache::open(folder, identity)),
        }
    }

    /// Finds the kernels in memory, and has `make` produce the rest, in their order. This suits a
    /// back end that compiles many into one module, which it may keep in [`Self::disk`].
    pub fn get_or_make(
        &self,
        kernels: &[Kernel],
        make: impl FnOnce(&[(Key, &Kernel)]) -> Result<Vec<T>>,
    ) -> Result<Vec<Arc<T>>> {
        let keys: Vec<Key> = kernels.iter().map(Key::of).collect();
        let mut loaded = self.loaded.lock();
        let found: Vec<_> = keys.iter().map(|&key| loaded.get(key)).collect();
        drop(loaded);

        let missing = (0..kernels.len()).filter(|&index| found[index].is_none());
        let missing: Vec<_> = missing.map(|index| (keys[index], &kernels[index])).collect();
        let mut made = if missing.is_empty() { Vec::new() } else { make(&missing)? }.into_iter();

        let mut loaded = self.loaded.lock();
        let mut add = |key| loaded.insert(key, made.next().expect("one is made for each"));
        Ok(found
            .into_iter()
            .zip(keys)
            .map(|(found, key)| found.unwrap_or_else(|| add(key)))
            .collect())
    }

    /// Finds the kernels in memory or on disk, and has `compile` produce the code of the rest.
    /// `load` readies the code of all that were not in memory. Both keep the order.
    pub fn get_or_compile(
        &self,
        kernels: &[Kernel],
        compile: impl FnOnce(&[&Kernel]) -> Result<Vec<Vec<u8>>>,
        load: impl FnOnce(&[Vec<u8>]) -> Result<Vec<T>>,
    ) -> Result<Vec<Arc<T>>> {
        self.get_or_make(kernels, |wanted| {
            let mut code: Vec<_> = wanted.iter().map(|&(key, _)| self.disk()?.get(key)).collect();
            let missing: Vec<_> = (0..code.len()).filter(|&index| code[index].is_none()).collect();
            if !missing.is_empty() {
                let kernels: Vec<_> = missing.iter().map(|&index| wanted[index].1).collect();
                for (index, compiled) in missing.into_iter().zip(compile(&kernels)?) {
                    if let Some(disk) = self.disk() {
                        disk.put(wanted[index].0, &compiled);
                    }
                    code[index] = Some(compiled);
                }
            }
            load(&code.into_iter().flatten().collect::<Vec<_>>())
        })
    }

    pub fn disk(&self) -> Option<&DiskCache> {
        self.disk.as_ref()
    }
}

impl<T> Loaded<T> {
    fn get(&mut self, key: Key) -> Option<Arc<T>> {
        self.clock += 1;
        let (kernel, last_used) = self.kernels.get_mut(&key)?;
        *last_used = self.clock;
        Some(kernel.clone())
    }

    fn insert(&mut self, key: Key, kernel: T) -> Arc<T> {
        if self.kernels.len() >= MAX_LOADED {
            let mut times: Vec<u64> = self.kernels.values().map(|&(_, time)| time).collect();
            let median = *times.select_nth_unstable(MAX_LOADED / 2).1;
            self.kernels.retain(|_, &mut (_, time)| time > median);
        }
        self.clock += 1;
        let kernel = Arc::new(kernel);
        self.kernels.insert(key, (kernel.clone(), self.clock));
        kernel
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_kernels_go() {
        let mut loaded = Loaded { kernels: FxHashMap::default(), clock: 0 };
        for number in 0..3 * MAX_LOADED {
            loaded.insert(Key::of(number), number);
            assert_eq!(loaded.get(Key::of(0_usize)).as_deref(), Some(&0));
            assert!(loaded.kernels.len() <= MAX_LOADED);
        }
        assert!(loaded.get(Key::of(1_usize)).is_none());
    }
}
