//! The ops that stay whole on a GPU, because no nest can say how their threads work together.

use millstream_graph::{Op, TensorType};
use millstream_kernel::scalar;

use super::fourier::Fourier;
use super::matrices::SmallMatrices;
use super::part::{Launch, assemble};
use super::sort::{Lists, Sort};
use crate::composites::{MAX_AXIS, SHORT_ROW, is_key_sort};
use crate::nest::BufferId;
use crate::schedule::{Context, Job};
use crate::target::Gpu;

pub struct Routine(Kind);

enum Kind {
    Sort(Sort),
    Matrices(SmallMatrices),
    Fourier(Fourier),
}

impl Routine {
    pub fn of(op: &Op, inputs: &[&TensorType], gpu: &Gpu) -> Option<Self> {
        if let Op::Matrix(op) = op {
            return SmallMatrices::new(*op, inputs, gpu).map(|it| Self(Kind::Matrices(it)));
        }
        if let Op::Fft { .. } = op {
            return Fourier::new(op, inputs, gpu).map(|it| Self(Kind::Fourier(it)));
        }
        let keys = is_key_sort(op, inputs).then(|| inputs[0])?;
        let (length, key) = (keys.shape[keys.rank() - 1], scalar::storage(keys.dtype));
        // In shorter rows, comparing every pair is quicker, and fuses with its neighbours.
        (SHORT_ROW + 1..=MAX_AXIS).contains(&length).then(|| {
            let shape = [keys.elements() / length, length].map(|size| size as i64);
            Self(Kind::Sort(Sort::new(shape, key, key.bits().into())))
        })
    }

    /// The op's inputs and then its results are the first buffers.
    pub fn emit(self, gpu: &Gpu, context: &mut Context) -> Vec<Job> {
        let launches: Vec<Launch> = match self.0 {
            Kind::Sort(sort) => {
                let from = Lists { keys: BufferId(0), values: Some(BufferId(1)) };
                sort.plan(from, [2, 3].map(BufferId), gpu, context)
            }
            Kind::Fourier(fourier) => fourier.plan(context),
            Kind::Matrices(matrices) => vec![vec![Box::new(matrices)]],
        };
        launches.iter().map(|parts| assemble(parts, gpu)).collect()
    }
}
