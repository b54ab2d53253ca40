//! NumPy's `.npy` files, for tensors whose type is already known.

use itertools::Itertools;
use millstream_graph::{DType, Literal, TensorType};

const MAGIC: &[u8] = b"\x93NUMPY";
const HEADER_ALIGNMENT: usize = 64;

/// NumPy's name for a type, without the byte order. It saves those that it lacks as raw bytes.
fn descriptor(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        _ if dtype.is_complex() => 'c',
        _ if dtype.is_float() || dtype.bits() < 8 => 'V',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.bytes())
}

fn shape(ty: &TensorType) -> String {
    format!("({}{})", ty.shape.iter().format(","), if ty.rank() == 1 { "," } else { "" })
}

pub fn write(tensor: &Literal) -> Vec<u8> {
    let (descriptor, shape) = (descriptor(tensor.ty().dtype), shape(tensor.ty()));
    let header = format!("{{'descr': '<{descriptor}', 'fortran_order': False, 'shape': {shape}}}");
    let before = MAGIC.len() + 4;
    let length = (before + header.len() + 1).next_multiple_of(HEADER_ALIGNMENT) - before;
    let header = format!("{header:0$}\n", length - 1);
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes(), &tensor.dense_bytes()]
        .concat()
}

pub fn read(file: &[u8], ty: &TensorType) -> Result<Literal, String> {
    let (header, data) = split(file).ok_or("it is not a .npy file")?;
    let header = String::from_utf8_lossy(header);
    let fields: String = header.split_whitespace().collect();
    let descriptor = descriptor(ty.dtype);
    let right_type =
        ['<', '|'].iter().any(|order| fields.contains(&format!("'{order}{descriptor}'")));
    if !right_type || !fields.contains(&shape(ty)) || !fields.contains("'fortran_order':False") {
        return Err(format!(
            "the program wants a row-major {ty}, but it holds {:?}",
            header.trim()
        ));
    }
    if data.len() != ty.bytes() {
        return Err(format!("it has {} bytes of data, but a {ty} has {}", data.len(), ty.bytes()));
    }
    Literal::new(ty.clone(), data).map_err(|why| why.to_string())
}

/// The header and the data.
fn split(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&[major, _], rest) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (length, rest) = rest.split_at_checked(if major == 1 { 2 } else { 4 })?;
    rest.split_at_checked(length.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte)))
}
