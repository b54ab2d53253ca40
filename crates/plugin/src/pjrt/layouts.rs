//! The layouts extension. Every buffer is row-major, so a layout is only a rank.

use std::ffi::c_void;

use itertools::Itertools;
use millstream::{Error, Result};
use millstream_graph::TensorType;

use super::abi::{Entry, List, Owned, entry, nothing};
use super::buffer::Buffer;
use super::{executable, shardings};

#[derive(Clone, Copy)]
pub struct Layout {
    rank: usize,
}

static LAYOUTS: [Layout; TensorType::MAX_RANK + 1] = {
    let mut layouts = [Layout { rank: 0 }; TensorType::MAX_RANK + 1];
    let mut rank = 0;
    while rank < layouts.len() {
        layouts[rank].rank = rank;
        rank += 1;
    }
    layouts
};

impl Layout {
    pub fn of(rank: usize) -> &'static Self {
        &LAYOUTS[rank]
    }

    /// As XLA prints it: the axes from the fastest to the slowest.
    fn serialize(&self) -> Result<Owned<u8>> {
        Ok(format!("{{{}}}", (0..self.rank).rev().format(",")).into_bytes().into())
    }
}

#[repr(C)]
struct DefaultLayout {
    owner: *const c_void,
    code: i32,
    dims: List<i64>,
    layout: *const Layout,
}

fn default_layout(arguments: &mut DefaultLayout) -> Result<()> {
    let layout = LAYOUTS.get(arguments.dims.length);
    arguments.layout = layout.ok_or_else(|| Error::Invalid("the rank is over the limit".into()))?;
    Ok(())
}

#[repr(C)]
pub struct Extension {
    size: usize,
    kind: i32,
    next: &'static shardings::Extension,
    entries: [Entry; 7],
}

pub static EXTENSION: Extension = Extension {
    size: size_of::<Extension>(),
    kind: 4,
    next: &shardings::EXTENSION,
    entries: [
        // Destroys a layout.
        entry!(call nothing),
        entry!(query Layout::serialize),
        // A client's default.
        entry!(call default_layout),
        entry!(query |buffer: &Buffer| Ok(Layout::of(buffer.shape.dims.len()))),
        // A topology's default.
        entry!(call default_layout),
        entry!(query executable::output_layouts),
        entry!(query executable::parameter_layouts),
    ],
};
