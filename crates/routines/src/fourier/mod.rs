//! Fourier transforms over the last axes of a tensor.

mod lanes;
mod lines;
mod real;
mod registers;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use rustfft::{FftNum, FftPlanner};

use self::lanes::LANES;
use self::lines::{Layout, Lines};
use self::real::Halving;
use self::registers::InRegisters;
use crate::{Result, Threads, allocate, items_per_task, share, try_memory};

/// Rows go through all their steps in groups of about this many elements, which stay in the cache.
const GROUP: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    /// An inverse transform divides by the number of points.
    pub inverse: bool,
    /// Whether the signal is real, so that its spectrum holds half of the last axis.
    pub real: bool,
    pub double_precision: bool,
}

trait Float: FftNum + Pod + InRegisters + Into<f64> {
    fn nearest(value: f64) -> Self {
        Self::from_f64(value).expect("a float has a value near any other")
    }
}
impl Float for f32 {}
impl Float for f64 {}

pub trait Transform: Send + Sync {
    /// The most memory that a run on an input of this size allocates.
    fn working_bytes(&self, input_bytes: usize, threads: &dyn Threads) -> usize;

    fn run(&self, input: &[u8], output: &mut [u8], threads: &dyn Threads) -> Result;
}

/// The most memory that [`plan`] takes, to make its tables and to keep them.
pub fn table_bytes(kind: Kind, lengths: &[usize]) -> usize {
    let elements = lengths.iter().map(|&length| lines::table_elements(length));
    let element =
        if kind.double_precision { size_of::<Complex<f64>>() } else { size_of::<Complex<f32>>() };
    elements.fold(0, usize::saturating_add).saturating_mul(element)
}

/// Prepares `batch` transforms over axes of these lengths, none of which is zero.
pub fn plan(kind: Kind, batch: usize, lengths: &[usize]) -> Result<Box<dyn Transform>> {
    try_memory(table_bytes(kind, lengths))?;
    Ok(match kind.double_precision {
        false => Box::new(Plan::<f32>::new(kind, batch, lengths)),
        true => Box::new(Plan::<f64>::new(kind, batch, lengths)),
    })
}

struct Plan<T> {
    form: Form<T>,
    rows: Lines<T>,
    /// For the other axes, innermost first.
    columns: Vec<Lines<T>>,
    length: usize,
    /// The elements of a row of the spectrum.
    width: usize,
    scale: Option<T>,
}

/// How rows become the complex lines that are transformed.
enum Form<T> {
    Complex,
    FromEven(Halving<T>),
    /// An odd length cannot be halved, so two signals share a line instead.
    FromOdd,
    ToEven(Halving<T>),
    ToOdd,
}

fn zeros<T: FftNum>(count: usize) -> Result<Vec<Complex<T>>> {
    allocate(count, Complex::new(T::zero(), T::zero()))
}

fn root_of_unity<T: Float>(angle: f64) -> Complex<T> {
    // Quarter turns are exact, so that sums of whole numbers stay whole.
    let part = |part: f64| T::nearest(if part.abs() < 1e-15 { 0.0 } else { part });
    Complex::new(part(angle.cos()), part(angle.sin()))
}

impl<T: Float> Transform for Plan<T> {
    fn working_bytes(&self, input_bytes: usize, threads: &dyn Threads) -> usize {
        let RowWork { from, copied, .. } = self.row_work();
        let rows = input_bytes / size_of::<T>() / from;
        let (points, mut width) = (rows * self.width, self.width);
        let own = (copied + self.rows.scratch(None)) * size_of::<Complex<T>>();
        let mut most = own * threads.count().min(rows);
        for lines in &self.columns {
            let columns = columns_per_task(threads, points / lines.length(), lines.length());
            let pieces = points / width * width.div_ceil(columns) * size_of::<&[T]>();
            let tasks = points / (lines.length() * width) * width.div_ceil(columns);
            let own = lines.scratch(Some(width)) * size_of::<Complex<T>>();
            most = most.max(pieces + own * threads.count().min(tasks));
            width *= lines.length();
        }
        most + if self.copies_input() { input_bytes } else { 0 }
    }

    fn run(&self, input: &[u8], output: &mut [u8], threads: &dyn Threads) -> Result {
        if self.copies_input() {
            let mut spectrum = zeros(input.len() / size_of::<Complex<T>>())?;
            spectrum.copy_from_slice(cast_slice(input));
            self.transform_columns(&mut spectrum, threads)?;
            return self.transform_rows(cast_slice(&spectrum), cast_slice_mut(output), threads);
        }
        self.transform_rows(cast_slice(input), cast_slice_mut(output), threads)?;
        if self.columns.is_empty() {
            Ok(())
        } else {
            self.transform_columns(cast_slice_mut(output), threads)
        }
    }
}

/// The parts of a row's input and output, the rows that go together, and the elements to copy them to.
struct RowWork {
    from: usize,
    to: usize,
    group: usize,
    copied: usize,
}

fn columns_per_task(threads: &dyn Threads, columns: usize, height: usize) -> usize {
    items_per_task(threads, columns, 8 * height).next_multiple_of(LANES)
}

impl<T: Float> Plan<T> {
    fn new(kind: Kind, batch: usize, lengths: &[usize]) -> Self {
        let (length, points) = (lengths[lengths.len() - 1], lengths.iter().product::<usize>());
        let halving = || Halving::new(length, kind.inverse);
        let (form, line) = match (kind.real, kind.inverse, length.is_multiple_of(2)) {
            (false, ..) => (Form::Complex, length),
            (true, false, true) => (Form::FromEven(halving()), length / 2),
            (true, false, false) => (Form::FromOdd, length),
            (true, true, true) => (Form::ToEven(halving()), length / 2),
            (true, true, false) => (Form::ToOdd, length),
        };
        let (rows, width) =
            (batch * points / length, if kind.real { length / 2 + 1 } else { length });
        let mut planner = FftPlanner::new();
        let mut lines = |size, layout| Lines::new(&mut planner, size, layout, kind.inverse);
        let heights = lengths.iter().rev().skip(1);
        Self {
            form,
            rows: lines((line, rows), Layout::Rows),
            columns: heights.map(|&it| lines((it, rows / it * width), Layout::Columns)).collect(),
            length,
            width,
            scale: kind.inverse.then(|| T::nearest(1.0 / (points / length * line) as f64)),
        }
    }

    /// Whether the columns come first, and so cannot be transformed in the result's memory.
    fn copies_input(&self) -> bool {
        matches!(self.form, Form::ToEven(_) | Form::ToOdd) && !self.columns.is_empty()
    }

    fn row_work(&self) -> RowWork {
        let (line, spectrum) = (self.rows.length(), 2 * self.width);
        let lines = GROUP.div_ceil(line).next_multiple_of(self.rows.together());
        let (from, to, group, copies) = match self.form {
            Form::Complex => (spectrum, spectrum, lines, 0),
            Form::FromEven(_) => (self.length, spectrum, lines, 1),
            Form::FromOdd => (self.length, spectrum, 2 * lines, 2),
            Form::ToEven(_) => (spectrum, self.length, lines, 1),
            Form::ToOdd => (spectrum, self.length, lines, 2),
        };
        RowWork { from, to, group, copied: copies * group * line }
    }

    fn transform_rows(&self, input: &[T], output: &mut [T], threads: &dyn Threads) -> Result {
        let RowWork { from, to, group, copied } = self.row_work();
        // The same rows are paired however many threads there are.
        let rows =
            items_per_task(threads, input.len() / from, 4 * self.length).next_multiple_of(group);
        share(
            threads,
            input.chunks(rows * from).zip(output.chunks_mut(rows * to)),
            |(input, output)| {
                let mut copy = zeros(copied / group * group.min(input.len() / from))?;
                let mut scratch = zeros(self.rows.scratch(None))?;
                for (input, output) in input.chunks(group * from).zip(output.chunks_mut(group * to))
                {
                    let copy = &mut copy[..copied / group * (input.len() / from)];
                    self.transform_group(input, output, copy, &mut scratch);
                    if let Some(scale) = self.scale {
                        output.iter_mut().for_each(|part| *part = *part * scale);
                    }
                }
                Ok(())
            },
        )
    }

    fn transform_group(
        &self,
        input: &[T],
        output: &mut [T],
        copy: &mut [Complex<T>],
        scratch: &mut [Complex<T>],
    ) {
        let (line, width) = (self.rows.length(), self.width);
        let mut transform = |from: &[Complex<T>], to: &mut [Complex<T>]| {
            self.rows.transform_rows(from, to, scratch)
        };
        match &self.form {
            Form::Complex => transform(cast_slice(input), cast_slice_mut(output)),
            Form::FromEven(halving) => {
                transform(cast_slice(input), copy);
                let rows = copy.chunks(line).zip(cast_slice_mut(output).chunks_mut(width));
                rows.for_each(|(halved, spectrum)| halving.unfold(halved, spectrum));
            }
            Form::ToEven(halving) => {
                let rows = cast_slice(input).chunks(width).zip(copy.chunks_mut(line));
                rows.for_each(|(spectrum, halved)| halving.fold(spectrum, halved));
                transform(copy, cast_slice_mut(output));
            }
            Form::FromOdd => {
                // The rows that each line is made of.
                let mut sources = Vec::with_capacity(input.len() / line);
                for (first, signals) in (0..).step_by(2).zip(input.chunks(2 * line)) {
                    match signals.split_at(line) {
                        (one, other) if real::can_pair(one, other) => {
                            sources.push(first..first + 2)
                        }
                        _ => sources
                            .extend((first..first + signals.len() / line).map(|it| it..it + 1)),
                    }
                }
                let (lines, spectra) =
                    copy[..2 * sources.len() * line].split_at_mut(sources.len() * line);
                for (rows, to) in sources.iter().zip(lines.chunks_mut(line)) {
                    real::pair(&input[rows.start * line..rows.end * line], to);
                }
                transform(lines, spectra);
                let output = cast_slice_mut(output);
                for (rows, from) in sources.iter().zip(spectra.chunks(line)) {
                    real::separate(from, &mut output[rows.start * width..rows.end * width]);
                }
            }
            Form::ToOdd => {
                let (spectra, signals) = copy.split_at_mut(output.len());
                let rows = cast_slice(input).chunks(width).zip(spectra.chunks_mut(line));
                rows.for_each(|(spectrum, whole)| real::mirror(spectrum, whole));
                transform(spectra, signals);
                output.iter_mut().zip(signals).for_each(|(to, from)| *to = from.re);
            }
        }
    }

    fn transform_columns(&self, data: &mut [Complex<T>], threads: &dyn Threads) -> Result {
        let mut width = self.width;
        for lines in &self.columns {
            // A task takes some columns of some planes, as a piece of each of their rows.
            let planes = data.len() / (lines.length() * width);
            let columns = columns_per_task(threads, planes * width, lines.length());
            let mut tasks = Vec::new();
            for planes in data.chunks_mut((columns / width).max(1) * lines.length() * width) {
                let first = tasks.len();
                let list = || Vec::with_capacity(planes.len() / width);
                tasks.resize_with(first + width.div_ceil(columns), list);
                for row in planes.chunks_exact_mut(width) {
                    tasks[first..]
                        .iter_mut()
                        .zip(row.chunks_mut(columns))
                        .for_each(|(task, piece)| task.push(piece));
                }
            }
            share(threads, tasks.into_iter(), |mut pieces| lines.transform_columns(&mut pieces))?;
            width *= lines.length();
        }
        Ok(())
    }
}
