//! Software pipelining: some stages of shared memory are filled while another is multiplied.

use millstream_kernel::tensor::{Queue, TensorOp};
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::{Layout, Tile, advance, divide};
use crate::target::TensorCores;

/// Stages that rounds take in turn.
#[derive(Clone, Copy)]
pub struct Ring {
    pub memory: Memory,
    /// The word where the first stage starts, and those from one stage to the next.
    pub first: usize,
    pub stride: usize,
    pub stages: usize,
}

impl Ring {
    /// Where a round's stage starts.
    pub fn start(self, b: &mut Builder, round: Reg) -> Reg {
        let (_, stage) = divide(b, round, self.stages);
        let first = b.int(Scalar::I32, self.first as i64);
        advance(b, first, stage, self.stride)
    }

    pub fn tile(self, b: &mut Builder, round: Reg, layout: Layout) -> Tile {
        Tile { layout, memory: self.memory, start: self.start(b, round) }
    }
}

/// Keeps asynchronous copies `lead` rounds ahead of the tensor cores. Each round commits one batch,
/// empty or not, so that waiting can count them.
#[derive(Clone, Copy)]
pub struct Copies {
    pub cores: TensorCores,
    pub lead: usize,
}

impl Copies {
    /// Written out, the loads of all the first stages are in flight together, however they are made.
    pub fn fill(self, b: &mut Builder, fetch: impl Fn(&mut Builder, Reg)) {
        for round in 0..self.lead {
            let round = b.int(Scalar::I32, round as i64);
            fetch(b, round);
            b.tensor(TensorOp::Commit(Queue::Copies));
        }
    }

    /// Waits until this round's stage is ready for the cores.
    pub fn receive(self, b: &mut Builder) {
        b.tensor(TensorOp::Wait(Queue::Copies, self.lead as u8 - 1));
        if self.cores == TensorCores::Asynchronous {
            b.tensor(TensorOp::PublishLocals);
        }
        b.barrier();
    }

    /// Fetches the round that is `lead` ahead of this one, if there are so many.
    pub fn refill(
        self,
        b: &mut Builder,
        [round, rounds]: [Reg; 2],
        fetch: impl Fn(&mut Builder, Reg),
    ) {
        let ahead = b.add_int(round, self.lead as i64);
        let exists = b.lt(ahead, rounds);
        b.if_then(exists, |b| fetch(b, ahead));
        b.tensor(TensorOp::Commit(Queue::Copies));
    }
}
