//! PJRT's FFI extension, through which the caller gives its own data to a run's kernels.

use millstream::{Error, Result};

use crate::pjrt::abi::{Entry, entry, hand_over};
use crate::pjrt::profiler;

/// What PJRT calls an execute context: addresses, by the number of their type.
#[derive(Clone, Default)]
pub struct UserData(Vec<(i64, usize)>);

impl UserData {
    pub fn get(&self, kind: i64) -> Option<usize> {
        self.0.iter().find(|&&(known, _)| known == kind).map(|&(_, data)| data)
    }
}

pub fn create(context: &mut *mut UserData) -> Result<()> {
    *context = hand_over(UserData::default());
    Ok(())
}

#[repr(C)]
struct Add<'a> {
    context: &'a mut UserData,
    kind: i64,
    data: usize,
}

fn add(arguments: &mut Add) -> Result<()> {
    arguments.context.0.push((arguments.kind, arguments.data));
    Ok(())
}

fn refuse(_: &mut ()) -> Result<()> {
    Err(Error::Unsupported("registering with it: register kernels for cpu or CUDA".into()))
}

#[repr(C)]
pub struct Extension {
    size: usize,
    kind: i32,
    next: &'static profiler::Extension,
    entries: [Entry; 3],
}

pub static EXTENSION: Extension = Extension {
    size: size_of::<Extension>(),
    kind: 5,
    next: &profiler::EXTENSION,
    entries: [entry!(call refuse), entry!(call add), entry!(call refuse)],
};
