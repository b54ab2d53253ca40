//! Remembers things by a hash that is wide enough to stand for what was hashed.

use std::hash::{Hash, Hasher};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

/// A cache that grows past this many entries starts again.
const MOST_ENTRIES: usize = 1 << 13;

pub(super) struct Cache<T>(Mutex<FxHashMap<u128, T>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Cache<T> {
    pub fn get(&self, key: u128) -> Option<T> {
        self.0.lock().get(&key).cloned()
    }

    pub fn insert(&self, key: u128, value: T) {
        let mut entries = self.0.lock();
        if entries.len() >= MOST_ENTRIES {
            entries.clear();
        }
        entries.insert(key, value);
    }
}

impl Cache<u32> {
    /// How often `key` has been counted, this time included.
    pub fn count(&self, key: u128) -> u32 {
        let times = self.get(key).unwrap_or(0).saturating_add(1);
        self.insert(key, times);
        times
    }
}

/// Gathers whole words, which is much quicker than streaming bytes into the hash.
pub(super) struct Fingerprint {
    words: [u64; 64],
    len: usize,
}

pub(super) fn fingerprint(value: impl Hash) -> u128 {
    let mut words = Fingerprint::new();
    value.hash(&mut words);
    words.wide()
}

impl Fingerprint {
    #[inline]
    pub fn new() -> Self {
        Self { words: [0; 64], len: 0 }
    }

    #[inline]
    pub fn wide(&self) -> u128 {
        xxh3_128(bytemuck::cast_slice(&self.words[..self.len]))
    }

    #[cold]
    fn fold(&mut self) {
        let hash = xxh3_128_with_seed(bytemuck::cast_slice(&self.words), 1);
        self.len = 0;
        self.write_u128(hash);
    }
}

impl Hasher for Fingerprint {
    #[inline]
    fn write_u64(&mut self, word: u64) {
        if self.len == self.words.len() {
            self.fold();
        }
        self.words[self.len] = word;
        self.len += 1;
    }

    #[inline]
    fn write_u8(&mut self, value: u8) {
        self.write_u64(value.into());
    }

    #[inline]
    fn write_usize(&mut self, value: usize) {
        self.write_u64(value as u64);
    }

    #[inline]
    fn write_u128(&mut self, value: u128) {
        self.write_u64(value as u64);
        self.write_u64((value >> 64) as u64);
    }

    fn write(&mut self, bytes: &[u8]) {
        self.write_usize(bytes.len());
        for chunk in bytes.chunks(8) {
            self.write_u64(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    fn finish(&self) -> u64 {
        self.wide() as u64
    }
}
