//! The counter-based generators of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

use super::{index_at, position_of};
use crate::{Literal, RandomAlgorithm, TensorType};

/// Threefry-2x32 with 20 rounds. The first word is in the low bits.
fn threefry(key: u64, counter: u64) -> u64 {
    let (first, second) = (key as u32, (key >> 32) as u32);
    let keys = [first, second, first ^ second ^ RandomAlgorithm::THREEFRY_PARITY];
    let mut x = (counter as u32).wrapping_add(first);
    let mut y = ((counter >> 32) as u32).wrapping_add(second);
    for group in 1..=5 {
        for rotation in RandomAlgorithm::THREEFRY_ROTATIONS[(group - 1) % 2] {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        x = x.wrapping_add(keys[group % 3]);
        y = y.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    u64::from(y) << 32 | u64::from(x)
}

/// Philox-4x32 with 10 rounds. The first word is in the low bits.
fn philox(key: u64, counter: u128) -> u128 {
    let mut keys = [key as u32, (key >> 32) as u32];
    let mut words = [0, 1, 2, 3].map(|word| (counter >> (32 * word)) as u32);
    for _ in 0..10 {
        let [first, second] = [0, 1].map(|half| {
            u64::from(words[2 * half]) * u64::from(RandomAlgorithm::PHILOX_MULTIPLIERS[half])
        });
        words = [
            (second >> 32) as u32 ^ words[1] ^ keys[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ keys[1],
            first as u32,
        ];
        keys = [0, 1].map(|half| keys[half].wrapping_add(RandomAlgorithm::PHILOX_KEY_STEPS[half]));
    }
    words.iter().rfold(0, |bits, &word| bits << 32 | u128::from(word))
}

pub fn bits(algorithm: RandomAlgorithm, state: &Literal, ty: &TensorType) -> Vec<Literal> {
    let mut words: Vec<u128> = (0..state.ty().elements()).map(|word| state.bits(word)).collect();
    let key = words[0] as u64;
    // Narrower elements take the low bits of a whole word.
    let width = ty.dtype.bits().max(32);
    let (bits, counter) = match algorithm {
        RandomAlgorithm::Philox => {
            // A state of two words lends its key to the counter's upper half.
            let counter = words[1] | words.get(2).unwrap_or(&words[0]) << 64;
            let lanes = 128 / width;
            let bits = Literal::from_bits(ty.clone(), |position| {
                let block = philox(key, counter.wrapping_add((position / lanes) as u128));
                block >> (position % lanes * width)
            });
            (bits, counter.wrapping_add(ty.elements().div_ceil(lanes) as u128))
        }
        RandomAlgorithm::ThreeFry => {
            let (axis, blocks) = RandomAlgorithm::threefry_blocks(ty);
            let bits = Literal::from_bits(ty.clone(), |position| {
                let mut index = index_at(&ty.shape, position);
                let half = axis.map_or(0, |axis| {
                    let half = index[axis] % 2;
                    index[axis] /= 2;
                    half
                });
                let counter = words[1] + position_of(&blocks, index) as u128;
                (threefry(key, counter as u64) >> (32 * half)).into()
            });
            let counter = words[1] + blocks.iter().product::<usize>() as u128;
            (bits, u128::from(counter as u64) | words.get(2).unwrap_or(&0) << 64)
        }
    };
    for (half, word) in words[1..].iter_mut().enumerate() {
        *word = counter >> (64 * half);
    }
    vec![Literal::from_bits(state.ty().clone(), |word| words[word]), bits]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_the_published_ones() {
        assert_eq!(threefry(0, 0), 0x99ba4efe_6b200159);
        assert_eq!(threefry(0x03707344_13198a2e, 0x85a308d3_243f6a88), 0x483df7a0_c4923a9c);
        assert_eq!(philox(0, 0), 0x9b00dbd8_bc57ac4c_e169c58d_6627e8d5);
        assert_eq!(philox(u64::MAX, u128::MAX), 0x6d5451fd_a20bc7c6_41c83b0e_408f276d);
    }
}
