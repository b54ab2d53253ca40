//! Instructions that move values between lanes.

use super::Builder;
use crate::{Inst, Reg, Type};

impl Builder {
    /// The integers 0, 1, 2, ... across the lanes.
    pub fn lane_index(&mut self, ty: Type) -> Reg {
        self.emit(ty, Inst::LaneIndex)
    }

    /// A scalar in every lane. A vector that already has these lanes is returned as it is.
    pub fn splat(&mut self, x: Reg, lanes: u16) -> Reg {
        let ty = self.type_of(x);
        if ty.lanes == lanes {
            return x;
        }
        let Some(x) = self.uniform(x) else { panic!("{ty} where {lanes} lanes are needed") };
        match self.bits_of(x) {
            Some(bits) => self.constant(ty.with_lanes(lanes), bits),
            None if lanes == 1 => x,
            None => self.emit(ty.with_lanes(lanes), Inst::Splat(x)),
        }
    }

    /// Whether every lane is known to hold the same value.
    pub fn is_uniform(&self, x: Reg) -> bool {
        self.lanes_of(x) == 1 || matches!(self.inst_of(x), Some(Inst::Constant(_) | Inst::Splat(_)))
    }

    /// The scalar that every lane holds, if that is known.
    pub fn uniform(&mut self, x: Reg) -> Option<Reg> {
        match self.inst_of(x) {
            _ if self.lanes_of(x) == 1 => Some(x),
            Some(&Inst::Constant(bits)) => Some(self.constant(self.scalar_of(x), bits)),
            Some(&Inst::Splat(scalar)) => Some(scalar),
            _ => None,
        }
    }

    pub fn extract(&mut self, x: Reg, lane: u16) -> Reg {
        self.uniform(x).unwrap_or_else(|| self.permute(x, [lane]))
    }

    /// `lanes` consecutive lanes, from `start` on.
    pub fn slice(&mut self, x: Reg, start: u16, lanes: u16) -> Reg {
        self.permute(x, start..start + lanes)
    }

    /// Picks lanes of one value.
    pub fn permute(&mut self, x: Reg, picks: impl IntoIterator<Item = u16>) -> Reg {
        let picks: Box<[u16]> = picks.into_iter().collect();
        let (from, lanes) = (self.type_of(x), picks.len() as u16);
        assert!(lanes > 0 && picks.iter().all(|&it| it < from.lanes), "lanes {picks:?} of {from}");
        if picks.iter().copied().eq(0..from.lanes) {
            return x;
        }
        if self.is_uniform(x) {
            return self.splat(x, lanes);
        }
        match self.inst_of(x) {
            Some(Inst::LaneIndex) if lanes == 1 => return self.int(from.scalar, picks[0].into()),
            Some(Inst::Concat(parts)) => {
                let width = self.lanes_of(parts[0]);
                let part = picks[0] / width;
                if picks.iter().all(|pick| pick / width == part) {
                    let part = parts[usize::from(part)];
                    return self
                        .permute(part, picks.iter().map(|it| it % width).collect::<Vec<_>>());
                }
            }
            _ => {}
        }
        self.emit(from.with_lanes(lanes), Inst::Shuffle(x, x, picks))
    }

    /// Picks lanes from two values of one type, numbered as if concatenated.
    pub fn shuffle(&mut self, x: Reg, y: Reg, picks: impl IntoIterator<Item = u16>) -> Reg {
        let picks: Box<[u16]> = picks.into_iter().collect();
        let from = self.type_of(x);
        assert_eq!(from, self.type_of(y), "the operands of shuffle");
        let within = picks.iter().map(|pick| pick % from.lanes);
        if x == y || picks.iter().all(|&pick| pick < from.lanes) {
            self.permute(x, within)
        } else if picks.iter().all(|&pick| pick >= from.lanes) {
            self.permute(y, within)
        } else {
            self.emit(from.with_lanes(picks.len() as u16), Inst::Shuffle(x, y, picks))
        }
    }

    /// The lanes of values of one type, one after another.
    pub fn concat(&mut self, parts: &[Reg]) -> Reg {
        let part = self.type_of(parts[0]);
        assert!(parts.iter().all(|&x| self.type_of(x) == part), "the operands of concat differ");
        let lanes = part.lanes * parts.len() as u16;
        if parts.len() == 1 || self.is_uniform(parts[0]) && parts.iter().all(|&x| x == parts[0]) {
            return self.splat(parts[0], lanes);
        }
        self.emit(part.with_lanes(lanes), Inst::Concat(parts.into()))
    }

    /// Transposes a square of vectors, whose side is a power of two.
    pub fn transpose(&mut self, rows: &[Reg]) -> Vec<Reg> {
        let side = rows.len() as u16;
        assert!(side.is_power_of_two(), "a transposition of {side} vectors");
        let mut rows: Vec<Reg> = rows.iter().map(|&row| self.splat(row, side)).collect();
        // Each round exchanges one bit of the row's number with that bit of the lane's.
        for bit in (0..side.ilog2()).rev().map(|bit| 1 << bit) {
            for upper in (0..side).filter(|row| row & bit == 0) {
                let pair = [upper, upper + bit].map(usize::from);
                let [x, y] = pair.map(|row| rows[row]);
                for (row, half) in pair.into_iter().zip([0, bit]) {
                    let pick = |lane| (lane & !bit) + half + if lane & bit == 0 { 0 } else { side };
                    rows[row] = self.shuffle(x, y, (0..side).map(pick));
                }
            }
        }
        rows
    }

    /// Combines all lanes into a scalar, by halves, in an order that only the lanes decide.
    pub fn reduce_lanes(
        &mut self,
        mut x: Reg,
        mut combine: impl FnMut(&mut Self, Reg, Reg) -> Reg,
    ) -> Reg {
        let mut left_over = Vec::new();
        while self.lanes_of(x) > 1 {
            let lanes = self.lanes_of(x);
            if lanes % 2 == 1 {
                left_over.push(self.extract(x, lanes - 1));
            }
            let [low, high] = [0, lanes / 2].map(|start| self.slice(x, start, lanes / 2));
            x = combine(self, low, high);
        }
        left_over.into_iter().fold(x, |total, lane| combine(self, total, lane))
    }
}
