//! Random fills from Philox 4x32-10, whose sequence is the same on every device.

use millstream_graph::{DType, Op, RandomAlgorithm, TensorType, UnaryOp};

use crate::number::Numbers;
use crate::stream::{Call, Trace, Value};
use crate::{Array, Device, Element, Number, Real, Result, Stream, Tensor};

/// A position in a random sequence. Each fill moves it on, by whole blocks of 128 bits.
pub struct Generator {
    /// The key, then the low and the high half of the counter.
    state: Array<u64>,
}

impl Generator {
    pub fn new(device: &Device, seed: u64) -> Result<Self> {
        Self::at(device, seed, 0)
    }

    /// The generator whose key is `seed`, after `blocks` blocks.
    pub fn at(device: &Device, seed: u64, blocks: u128) -> Result<Self> {
        Ok(Self {
            state: Array::from_slice(device, &[seed, blocks as u64, (blocks >> 64) as u64])?,
        })
    }
}

/// The next `count` words, with the state, which is operand 0, moved on.
fn words<'a>(trace: &Trace<'a>, dtype: DType, count: usize) -> Value<'a> {
    let op =
        Op::RandomBits { algorithm: RandomAlgorithm::Philox, ty: TensorType::new(dtype, &[count]) };
    let results = trace.scope().add_all(&[trace.read(0)], |graph, state| graph.add_all(op, state));
    trace.write(0, results[0]);
    results[1]
}

/// `count` rows of `width` evenly spaced numbers from zero up to one, as one value for each column.
fn fractions<'a>(trace: &Trace<'a>, dtype: DType, count: usize, width: usize) -> Vec<Value<'a>> {
    let (word, digits) = if dtype == DType::F64 { (DType::U64, 53) } else { (DType::U32, 24) };
    let bits = words(trace, word, count * width).reshape(&[count, width]) >> (word.bits() - digits);
    let fractions = bits.convert(dtype) * 0.5f64.powi(digits as i32);
    (0..width).map(|column| fractions.slice(1, column..column + 1)).collect()
}

impl Stream {
    fn draw<T: Element>(
        &self,
        name: &'static str,
        generator: &Generator,
        to: &Tensor<T>,
        numbers: Numbers,
        build: fn(&Trace<'_>, &()),
    ) -> Result<&Self> {
        let operands = &[
            Tensor::from(&generator.state).named("generator").written(),
            to.named("to").written(),
        ];
        self.call(Call { name, options: (), operands, numbers, work: 0, build })
    }

    /// The generator's own output, in row-major order.
    pub fn random_bits(&self, generator: &Generator, to: &Tensor<u32>) -> Result<&Self> {
        self.draw("random_bits", generator, to, Numbers::default(), |trace, ()| {
            let shape = trace.shape(1);
            trace.write(1, words(trace, DType::U32, shape.iter().product()).reshape(&shape));
        })
    }

    /// Numbers from zero up to one. Each part of a complex number is drawn alone.
    pub fn uniform<T: Number>(&self, generator: &Generator, to: &Tensor<T>) -> Result<&Self> {
        self.draw("uniform", generator, to, Numbers::default(), |trace, ()| {
            let (dtype, shape) = (trace.dtype(1), trace.shape(1));
            let parts = fractions(
                trace,
                dtype.real(),
                shape.iter().product(),
                1 + usize::from(dtype.is_complex()),
            );
            let value =
                parts.into_iter().reduce(Value::with_imaginary).expect("there is a real part");
            trace.write(1, value.reshape(&shape));
        })
    }

    /// Normally distributed numbers, by the Box-Muller transform. Devices agree on them to rounding.
    pub fn gaussian<T: Real>(
        &self,
        generator: &Generator,
        mean: T,
        deviation: T,
        to: &Tensor<T>,
    ) -> Result<&Self> {
        let numbers = Numbers::of(T::DTYPE, [deviation, mean].map(Into::<f64>::into));
        self.draw("gaussian", generator, to, numbers, |trace, ()| {
            let (dtype, shape) = (trace.dtype(1), trace.shape(1));
            let count: usize = shape.iter().product();
            let pairs = fractions(trace, dtype, count.div_ceil(2), 2);
            let radius = ((-pairs[0]).log1p() * -2.0).sqrt() * trace.number(dtype);
            let angle = pairs[1] * std::f64::consts::TAU;
            let both = Value::concatenate(
                &[UnaryOp::Cos, UnaryOp::Sin].map(|op| angle.unary(op) * radius),
                1,
            );
            let values = both.reshape(&[both.size(0) * 2]).slice(0, 0..count) + trace.number(dtype);
            trace.write(1, values.reshape(&shape));
        })
    }
}
