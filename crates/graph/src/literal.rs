//! Tensors whose contents are known.

use std::sync::Arc;

use crate::{DType, Error, Result, Scalar, TensorType};

/// A Rust type that is laid out as one element of `DTYPE`.
pub trait Element: bytemuck::Pod {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f32 => F32, f64 => F64,
    num_complex::Complex32 => C64, num_complex::Complex64 => C128
);

/// A constant tensor, as little-endian bytes. Equality is by bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    ty: TensorType,
    bytes: Arc<[u8]>,
}

impl Literal {
    /// Takes every element in row-major order, or one element that stands for all.
    pub fn new(ty: TensorType, bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        ty.check()?;
        let bytes = bytes.into();
        if bytes.len() != ty.bytes() && bytes.len() != ty.dtype.bytes() {
            return Err(Error::Invalid(format!("{} bytes cannot hold a {ty}", bytes.len())));
        }
        Ok(Self { ty, bytes })
    }

    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::new(TensorType::new(T::DTYPE, shape), bytemuck::cast_slice(elements))
    }

    /// Takes the bits of the element at each row-major position.
    pub fn from_bits(ty: TensorType, mut bits: impl FnMut(usize) -> u128) -> Self {
        let width = ty.dtype.bytes();
        let mut bytes = Vec::with_capacity(ty.bytes());
        for position in 0..ty.elements() {
            bytes.extend_from_slice(&bits(position).to_le_bytes()[..width]);
        }
        Self { ty, bytes: bytes.into() }
    }

    /// Takes the element at each row-major position, and converts it to the type.
    pub fn from_fn<S: Into<Scalar>>(ty: TensorType, mut element: impl FnMut(usize) -> S) -> Self {
        let dtype = ty.dtype;
        Self::from_bits(ty, |position| element(position).into().to_bits(dtype))
    }

    /// A tensor in which every element has these bits.
    pub fn splat_bits(ty: TensorType, bits: u128) -> Self {
        Self { bytes: bits.to_le_bytes()[..ty.dtype.bytes()].into(), ty }
    }

    /// A tensor in which every element is `value`, converted to the type.
    pub fn splat(ty: TensorType, value: impl Into<Scalar>) -> Self {
        let bits = value.into().to_bits(ty.dtype);
        Self::splat_bits(ty, bits)
    }

    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        Self::splat(TensorType::scalar(dtype), value)
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The stored bytes: one element if `is_splat`, else all of them.
    pub fn bytes(&self) -> &Arc<[u8]> {
        &self.bytes
    }

    /// The bytes of every element, even of a splat.
    pub fn dense_bytes(&self) -> Arc<[u8]> {
        if self.bytes.len() == self.ty.bytes() {
            return self.bytes.clone();
        }
        self.bytes.repeat(self.ty.elements()).into()
    }

    /// Whether one stored element stands for all.
    pub fn is_splat(&self) -> bool {
        self.bytes.len() == self.ty.dtype.bytes()
    }

    /// The value of every element, if this is stored as a splat.
    pub fn as_splat(&self) -> Option<Scalar> {
        self.is_splat().then(|| self.get(0))
    }

    /// The same tensor, stored as a splat if all its elements have the same bits.
    pub fn compacted(&self) -> Self {
        let mut elements = self.bytes.chunks_exact(self.ty.dtype.bytes());
        match elements.next() {
            Some(first) if elements.all(|element| element == first) => {
                Self { ty: self.ty.clone(), bytes: first.into() }
            }
            _ => self.clone(),
        }
    }

    /// The same storage under another shape: one with as many elements, or any for a splat.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Self::new(TensorType::new(self.ty.dtype, shape), self.bytes.clone())
    }

    /// The bits of the element at a row-major position.
    pub fn bits(&self, position: usize) -> u128 {
        let width = self.ty.dtype.bytes();
        let start = if self.is_splat() { 0 } else { position * width };
        let bytes = self.bytes[start..start + width].iter();
        bytes.rfold(0, |bits, &byte| bits << 8 | u128::from(byte))
    }

    /// The element at a row-major position.
    pub fn get(&self, position: usize) -> Scalar {
        Scalar::from_bits(self.ty.dtype, self.bits(position))
    }

    /// Every element in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar> {
        (0..self.ty.elements()).map(|position| self.get(position))
    }

    /// Every element, if they are `T`s.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.ty.dtype != T::DTYPE {
            return Err(Error::Invalid(format!("a {} cannot be read as {}", self.ty, T::DTYPE)));
        }
        let bytes = self.dense_bytes();
        Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }
}
