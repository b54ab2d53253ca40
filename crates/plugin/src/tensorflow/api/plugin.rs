//! TensorFlow's registries of ops and kernels, and what it tells a graph optimizer.

use std::ffi::{CString, c_int};

use rustc_hash::FxHashSet;

use super::c::{ListContents, ListSize};
use super::status::{c_string, checked};
use super::{Failure, Opaque, RawBuffer, Result, c};

#[derive(Clone, Copy)]
pub struct KernelFunctions {
    pub create: unsafe extern "C" fn(Opaque) -> Opaque,
    pub compute: unsafe extern "C" fn(Opaque, Opaque),
    pub delete: unsafe extern "C" fn(Opaque),
}

/// A serialized `OpList`.
pub fn serialized_ops() -> Vec<u8> {
    // SAFETY: the buffer is ours.
    unsafe { RawBuffer::take((c().TF_GetAllOpList)()) }
}

/// Registers a stateful op whose results have unknown shapes, from specifications as `REGISTER_OP`
/// takes them.
pub fn register_op(name: &str, inputs: &[&str], outputs: &[&str], attrs: &[&str]) -> Result<()> {
    // SAFETY: the builder copies each string, and registering consumes it.
    unsafe {
        let builder = (c().TF_NewOpDefinitionBuilder)(c_string(name).as_ptr());
        for (add, specifications) in [
            (c().TF_OpDefinitionBuilderAddInput, inputs),
            (c().TF_OpDefinitionBuilderAddOutput, outputs),
            (c().TF_OpDefinitionBuilderAddAttr, attrs),
        ] {
            specifications.iter().for_each(|each| add(builder, c_string(each).as_ptr()));
        }
        (c().TF_OpDefinitionBuilderSetIsStateful)(builder, true);
        let shapes = c().TF_ShapeInferenceContextSetUnknownShape;
        (c().TF_OpDefinitionBuilderSetShapeInferenceFunction)(builder, shapes);
        checked(|status| (c().TF_RegisterOpDefinition)(builder, status))
    }
}

/// Takes a serialized `KernelDef`, which TensorFlow reads only up to its first zero byte.
pub fn register_kernel(definition: Vec<u8>, functions: KernelFunctions) -> Result<()> {
    let definition = CString::new(definition)
        .map_err(|_| Failure::internal("a kernel's definition holds a zero byte"))?;
    let KernelFunctions { create, compute, delete } = functions;
    // SAFETY: the definition replaces the builder's names, and registering consumes the builder.
    checked(|status| unsafe {
        let builder =
            (c().TF_NewKernelBuilder)(c"".as_ptr(), c"".as_ptr(), create, compute, delete);
        let name = c"Millstream".as_ptr();
        (c().TF_RegisterKernelBuilderWithKernelDef)(definition.as_ptr(), name, builder, status);
    })
}

/// # Safety
/// `item` must be a `TF_GrapplerItem`.
pub unsafe fn fetched_nodes(item: Opaque) -> Result<FxHashSet<String>> {
    // SAFETY: the caller's promise.
    unsafe { names(item, c().TF_GetFetchNodesListSize, c().TF_GetFetchNodesList) }
}

/// # Safety
/// `item` must be a `TF_GrapplerItem`.
pub unsafe fn preserved_nodes(item: Opaque) -> Result<FxHashSet<String>> {
    // SAFETY: the caller's promise.
    unsafe { names(item, c().TF_GetNodesToPreserveListSize, c().TF_GetNodesToPreserveList) }
}

/// The names of nodes, without the number of an output.
unsafe fn names(item: Opaque, size: ListSize, list: ListContents) -> Result<FxHashSet<String>> {
    let (mut count, mut bytes): (c_int, usize) = (0, 0);
    // SAFETY: the second call writes as much as the first says, with the names one after another.
    let (lengths, storage) = unsafe {
        checked(|status| size(item, &mut count, &mut bytes, status))?;
        let mut starts = vec![std::ptr::null(); count as usize];
        let (mut lengths, mut storage) = (vec![0; count as usize], vec![0; bytes]);
        checked(|status| {
            let (starts, lengths) = (starts.as_mut_ptr(), lengths.as_mut_ptr());
            list(item, starts, lengths, count, storage.as_mut_ptr(), bytes, status);
        })?;
        (lengths, storage)
    };
    let mut rest = &storage[..];
    let names = lengths.into_iter().filter_map(|length| rest.split_off(..length));
    let node = |name: &[u8]| Some(str::from_utf8(name).ok()?.split(':').next()?.to_owned());
    Ok(names.filter_map(node).collect())
}
