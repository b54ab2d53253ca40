//! Decodes VHLO's types. Each function reads a reference to a type.

use millstream_graph::{DType, Dims, Error, Result, TensorType};

use super::cursor::Cursor;
use super::tables::{Entry, Tables};
use crate::tree::Tree;

const COMPLEX: u64 = 1;
const TENSOR: u64 = 20;
const ENCODED_TENSOR: u64 = 21;
const TOKEN: u64 = 22;
const TUPLE: u64 = 23;
const UNRANKED_TENSOR: u64 = 25;

/// Tuples may share their parts in the file, so a few bytes could describe a huge one.
const MAX_TUPLE_PARTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementType {
    Stored(DType),
    /// Only names the precision of a product.
    TensorFloat32,
    /// Stands for an absent type.
    None,
}

fn open<'a>(entry: &Entry<'a>) -> Result<(u64, Cursor<'a>)> {
    let mut data = entry.data;
    if entry.dialect != "vhlo" {
        return Err(data.error("a type is not one of VHLO's"));
    }
    Ok((data.unsigned()?, data))
}

pub fn element(tables: &Tables, cursor: &mut Cursor) -> Result<ElementType> {
    let (code, mut data) = open(cursor.pick(&tables.types)?)?;
    if code != COMPLEX {
        return real(code, &data);
    }
    match real(open(data.pick(&tables.types)?)?.0, &data)? {
        ElementType::Stored(DType::F32) => Ok(ElementType::Stored(DType::C64)),
        ElementType::Stored(DType::F64) => Ok(ElementType::Stored(DType::C128)),
        _ => Err(Error::Unsupported("complex numbers narrower than complex64".into())),
    }
}

fn real(code: u64, at: &Cursor) -> Result<ElementType> {
    use DType::*;
    Ok(ElementType::Stored(match code {
        0 => Bool,
        2 => Bf16,
        3 => F16,
        4 => F32,
        5 => F64,
        6 => F8E4M3Fn,
        7 => F8E5M2,
        10 => I4,
        11 => I8,
        12 => I16,
        13 => I32,
        9 | 14 => I64,
        15 => U4,
        16 => U8,
        17 => U16,
        18 => U32,
        19 => U64,
        27 => F8E4M3Fnuz,
        28 => F8E5M2Fnuz,
        29 => F8E4M3B11Fnuz,
        31 => I2,
        32 => U2,
        33 => return Ok(ElementType::None),
        34 => return Ok(ElementType::TensorFloat32),
        35 => F8E4M3,
        36 => F8E3M4,
        37 => F4E2M1Fn,
        40 => F8E8M0Fnu,
        24 | 30 => return Err(Error::Unsupported("quantized types".into())),
        38 | 39 => return Err(Error::Unsupported("6-bit floats".into())),
        _ => return Err(at.error(format_args!("type {code} is not a known element type"))),
    }))
}

pub fn dtype(tables: &Tables, cursor: &mut Cursor) -> Result<DType> {
    match element(tables, cursor)? {
        ElementType::Stored(dtype) => Ok(dtype),
        _ => Err(cursor.error("this element type cannot be stored")),
    }
}

pub fn tensor(tables: &Tables, cursor: &mut Cursor) -> Result<TensorType> {
    leaf(tables, cursor.pick(&tables.types)?)
}

fn leaf(tables: &Tables, entry: &Entry) -> Result<TensorType> {
    let dynamic = || Error::Unsupported("shapes that are not known when compiling".into());
    let (code, mut data) = open(entry)?;
    match code {
        TENSOR => {
            let shape: Dims = data.list(|data| data.signed()?.try_into().map_err(|_| dynamic()))?;
            let ty = TensorType { dtype: dtype(tables, &mut data)?, shape };
            ty.check().map(|()| ty)
        }
        TOKEN => Ok(TensorType::token()),
        ENCODED_TENSOR | UNRANKED_TENSOR => Err(dynamic()),
        _ => Err(Error::Unsupported(format!("values of VHLO's type {code}"))),
    }
}

/// The type of a value: a tensor, a token, or a tuple of such.
pub fn value(tables: &Tables, entry: &Entry) -> Result<Tree<TensorType>> {
    tree(tables, entry, 0, &mut 0)
}

fn tree(
    tables: &Tables,
    entry: &Entry,
    depth: usize,
    parts: &mut usize,
) -> Result<Tree<TensorType>> {
    *parts += 1;
    if depth > crate::MAX_NESTING {
        return Err(crate::too_deep());
    }
    if *parts > MAX_TUPLE_PARTS {
        return Err(Error::Unsupported(format!("tuples of over {MAX_TUPLE_PARTS} parts")));
    }
    match open(entry)? {
        (TUPLE, mut data) => data
            .list(|data| tree(tables, data.pick(&tables.types)?, depth + 1, parts))
            .map(Tree::Tuple),
        _ => leaf(tables, entry).map(Tree::Leaf),
    }
}
