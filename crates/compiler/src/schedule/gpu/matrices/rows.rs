//! Moves a row between memory and a thread's registers, in vectors where its layout allows.

use itertools::Itertools;
use millstream_kernel::{Builder, Memory, Reg};

/// Rows in shared memory are padded to a multiple of this many elements.
pub const VECTOR: i64 = 4;

pub fn padded(length: i64) -> i64 {
    (length as u64).next_multiple_of(VECTOR as u64) as i64
}

#[derive(Clone, Copy)]
pub struct Row {
    pub memory: Memory,
    pub first: Reg,
    pub stride: i64,
    /// It divides `first`, and the number of elements that are not masked.
    pub multiple: i64,
}

/// Is given the position of an access's first element, and returns its mask.
pub type Mask<'a> = &'a dyn Fn(&mut Builder, i64) -> Option<Reg>;

impl Row {
    /// It takes whole vectors.
    pub fn aligned(memory: Memory, first: Reg) -> Self {
        Self { memory, first, stride: 1, multiple: VECTOR }
    }

    fn lanes(self, b: &Builder) -> i64 {
        let most = 16 / b.element_of(self.memory).bytes() as i64;
        if self.stride == 1 { 1 << (self.multiple | most).trailing_zeros() } else { 1 }
    }

    pub fn load(self, b: &mut Builder, length: i64, mask: Mask) -> Vec<Reg> {
        let (lanes, mut values) = (self.lanes(b), Vec::new());
        for position in (0..length).step_by(lanes as usize) {
            let (index, mask) = (b.add_int(self.first, position * self.stride), mask(b, position));
            let vector = b.load(self.memory, index, lanes as u16, mask);
            values.extend((0..lanes.min(length - position)).map(|at| b.extract(vector, at as u16)));
        }
        values
    }

    pub fn store(self, b: &mut Builder, values: &[Reg], mask: Mask) {
        let lanes = self.lanes(b) as usize;
        for (position, part) in (0..).step_by(lanes).zip(values.chunks(lanes)) {
            let (index, mask) = (b.add_int(self.first, position * self.stride), mask(b, position));
            let vector =
                b.concat(&part.iter().copied().pad_using(lanes, |_| part[0]).collect_vec());
            b.store(self.memory, index, vector, mask);
        }
    }
}

pub fn unmasked(_: &mut Builder, _: i64) -> Option<Reg> {
    None
}
