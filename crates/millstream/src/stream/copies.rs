//! Copies and fills.

use std::sync::mpsc;

use millstream_graph::DType;

use super::{Call, Stream};

use crate::number::Numbers;
use crate::{Array, Element, Error, Event, Result, Tensor, require};

impl Stream {
    /// Copies between views of one shape, with any strides, converting the elements. Floats become
    /// integers by truncation, saturating. This also transposes, slices, broadcasts and concatenates.
    pub fn copy_tensor<S: Element, T: Element>(
        &self,
        from: &Tensor<S>,
        to: &Tensor<T>,
    ) -> Result<&Self> {
        require!(
            from.shape() == to.shape(),
            "copy_tensor: from has the shape {:?}, and to has {:?}",
            from.shape(),
            to.shape()
        );
        require!(
            T::DTYPE.is_complex() || !S::DTYPE.is_complex(),
            "copy_tensor: from is complex, and to is not"
        );
        self.call(Call {
            name: "copy_tensor",
            options: (),
            operands: &[from.named("from"), to.named("to").written()],
            numbers: Numbers::default(),
            work: 0,
            build: |trace, ()| trace.write(1, trace.read(0)),
        })
    }

    /// Sets every element of a view to these very bits.
    pub fn fill<T: Element>(&self, to: &Tensor<T>, value: T) -> Result<&Self> {
        let mut numbers = Numbers::default();
        match T::DTYPE.real() {
            DType::F64 => numbers.wide.extend(
                bytemuck::bytes_of(&value).chunks(8).map(bytemuck::pod_read_unaligned::<f64>),
            ),
            _ => {
                numbers.narrow.extend(bytemuck::bytes_of(&value).chunks(4).map(|word| {
                    word.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte))
                }))
            }
        }
        self.call(Call {
            name: "fill",
            options: (),
            operands: &[to.named("to").written()],
            numbers,
            work: 0,
            build: |trace, ()| {
                let (dtype, word) = (trace.dtype(0), || trace.number(DType::U32));
                let value = match dtype.bytes() {
                    _ if dtype.is_complex() || dtype == DType::F64 => trace.number(dtype),
                    1 => word().convert(DType::U8).bitcast(dtype),
                    2 => word().convert(DType::U16).bitcast(dtype),
                    4 => word().bitcast(dtype),
                    _ => (word().convert(DType::U64) | word().convert(DType::U64) << 32)
                        .bitcast(dtype),
                };
                trace.write(0, value);
            },
        })
    }

    /// Sets a whole array to zero.
    pub fn clear<T: Element>(&self, array: &Array<T>) -> Result<&Self> {
        self.call(Call {
            name: "clear",
            options: (),
            operands: &[Tensor::from(array).named("array").written()],
            numbers: Numbers::default(),
            work: 0,
            build: |trace, ()| trace.write(0, trace.scope().full(trace.dtype(0), &[], 0)),
        })
    }

    /// Copies host elements into a view, in row-major order, without waiting for earlier calls.
    pub fn upload<T: Element>(&self, from: &[T], to: &Tensor<T>) -> Result<&Self> {
        let (shape, elements) = (to.shape(), to.named("to").layout.elements());
        require!(
            from.len() == elements,
            "upload: from has {} elements, and to has the shape {shape:?}",
            from.len()
        );
        let staged = Array::from_slice(self.device(), from)?;
        self.copy_tensor(&Tensor::new(&staged, &shape), to)
    }

    /// Starts replacing an array's elements. Later calls on the array wait for them, and others go on.
    pub fn upload_from<T: Element, H>(&self, from: H, to: &Array<T>) -> Result<Transfer<H>>
    where
        H: AsRef<[T]> + Send + 'static,
    {
        let len = from.as_ref().len();
        require!(len == to.len(), "upload_from: from has {len} elements, and to has {}", to.len());
        require!(
            to.device() == self.device(),
            "upload_from: to is on another device than the stream"
        );
        let (sender, outcome) = mpsc::channel();
        let buffer =
            self.device().upload_on(&self.shared.aside(1)?, to.slot.bytes(), move |write| {
                write(bytemuck::cast_slice(from.as_ref()))?;
                // Nobody may be waiting any more.
                let _ = sender.send(Ok(from));
                Ok(())
            })?;
        let done = buffer.ready().clone();
        to.slot.replace(buffer).map(|()| Transfer { done, outcome })
    }

    /// Starts copying an array, as it is after the calls so far, into `to`. Later calls go on meanwhile.
    pub fn download<T: Element, H>(&self, from: &Array<T>, mut to: H) -> Result<Transfer<H>>
    where
        H: AsMut<[T]> + Send + 'static,
    {
        let len = to.as_mut().len();
        require!(len == from.len(), "download: from has {} elements, and to has {len}", from.len());
        require!(
            from.device() == self.device(),
            "download: from is on another device than the stream"
        );
        let buffer = from.slot.snapshot()?;
        let (sender, outcome) = mpsc::channel();
        let done = self.shared.aside(0)?.then(move || {
            let read = buffer.read(0, bytemuck::cast_slice_mut(to.as_mut()));
            // Nobody may be waiting any more.
            let _ = sender.send(read.map(|()| to));
            Ok(())
        });
        Ok(Transfer { done, outcome })
    }
}

/// A copy between the host and a device, which has the host's memory until it ends.
pub struct Transfer<H> {
    done: Event,
    outcome: mpsc::Receiver<Result<H>>,
}

impl<H> Transfer<H> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.done.is_ready()
    }

    /// Blocks until the copy ends, and gives the host's memory back.
    pub fn wait(self) -> Result<H> {
        self.done.wait()?;
        self.outcome.recv().map_err(|lost| Error::Internal(lost.to_string()))?
    }
}
