//! Shared memory that notices when two threads meet at a byte with no barrier between them.

use std::ops::Range;

use super::POISON;

/// Who has done something to a byte since the last barrier.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Visitors {
    Nobody,
    One(usize),
    Several,
}

impl Visitors {
    fn is_only(self, thread: usize) -> bool {
        self == Self::Nobody || self == Self::One(thread)
    }
}

pub struct Shared {
    pub bytes: Vec<u8>,
    readers: Vec<Visitors>,
    writers: Vec<Visitors>,
}

impl Shared {
    pub fn new(size: usize) -> Self {
        let nobody = vec![Visitors::Nobody; size];
        Self { bytes: vec![POISON; size], readers: nobody.clone(), writers: nobody }
    }

    pub fn barrier(&mut self) {
        self.readers.fill(Visitors::Nobody);
        self.writers.fill(Visitors::Nobody);
    }

    pub fn read(&mut self, thread: usize, range: Range<usize>) -> &[u8] {
        for byte in range.clone() {
            assert!(self.writers[byte].is_only(thread), "byte {byte} is read as it is written");
            let is_alone = self.readers[byte].is_only(thread);
            self.readers[byte] = if is_alone { Visitors::One(thread) } else { Visitors::Several };
        }
        &self.bytes[range]
    }

    /// For an atomic, which may meet others of its kind but nothing else.
    pub fn share(&mut self, range: Range<usize>) -> &mut [u8] {
        for byte in range.clone() {
            let is_plain = matches!(self.writers[byte], Visitors::One(_))
                || self.readers[byte] != Visitors::Nobody;
            assert!(!is_plain, "byte {byte} takes an atomic as it is used");
            self.writers[byte] = Visitors::Several;
        }
        &mut self.bytes[range]
    }

    pub fn write(&mut self, thread: usize, start: usize, bytes: &[u8]) {
        for (byte, &value) in (start..).zip(bytes) {
            let is_alone = self.readers[byte].is_only(thread) && self.writers[byte].is_only(thread);
            assert!(is_alone || self.bytes[byte] == value, "byte {byte} is written as it is used");
            (self.bytes[byte], self.writers[byte]) = (value, Visitors::One(thread));
        }
    }
}
