//! An eager context of our own, in which everything runs on TensorFlow's CPU device.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

use itertools::Itertools;

use super::status::{c_string, checked};
use super::{Opaque, Result, Tensor, c, internals};

const CPU: &CStr = c"/job:localhost/replica:0/task:0/device:CPU:0";
/// A serialized `ConfigProto` whose `device_count` gives no GPU, so that none is opened again.
const NO_GPU: &[u8] = b"\x0a\x07\x0a\x03GPU\x10\x00";

thread_local! {
    static IS_BEING_CREATED: Cell<bool> = const { Cell::new(false) };
}

pub struct EagerContext(Opaque);

// SAFETY: TensorFlow's contexts may be used from any thread.
unsafe impl Send for EagerContext {}
// SAFETY: as above.
unsafe impl Sync for EagerContext {}

/// A `TFE_TensorHandle`.
pub struct Handle(Opaque);

impl Handle {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        // SAFETY: the handle takes a reference of its own.
        checked(|status| unsafe { (c().TFE_NewTensorHandle)(tensor.0, status) }).map(Self)
    }

    pub fn tensor(&self) -> Result<Tensor> {
        // SAFETY: the handle is alive.
        checked(|status| unsafe { (c().TFE_TensorHandleResolve)(self.0, status) }).map(Tensor)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { (c().TFE_DeleteTensorHandle)(self.0) }
    }
}

struct Op(Opaque);

impl Drop for Op {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { (c().TFE_DeleteOp)(self.0) }
    }
}

impl EagerContext {
    pub fn get() -> Result<&'static Self> {
        static CONTEXT: OnceLock<Result<EagerContext>> = OnceLock::new();
        let create = || {
            IS_BEING_CREATED.set(true);
            let context = Self::new();
            IS_BEING_CREATED.set(false);
            context
        };
        CONTEXT.get_or_init(create).as_ref().map_err(Clone::clone)
    }

    /// Whether TensorFlow is asking for this context's devices. Were ours among them, an op that the
    /// CPU lacks would be placed there, and call itself.
    pub fn is_being_created() -> bool {
        IS_BEING_CREATED.get()
    }

    fn new() -> Result<Self> {
        // SAFETY: the options live until the end of this block, and the context copies them.
        unsafe {
            let options = (c().TFE_NewContextOptions)();
            let context = checked(|status| {
                (c().TFE_ContextOptionsSetConfig)(options, NO_GPU.as_ptr(), NO_GPU.len(), status)
            })
            .and_then(|()| checked(|status| (c().TFE_NewContext)(options, status)));
            (c().TFE_DeleteContextOptions)(options);
            let context = context?;
            // As in Python's context. Only then does an op get oneDNN's kernel.
            checked(|status| (c().TFE_ContextSetRunEagerOpAsFunction)(context, 1, status))?;
            Ok(Self(context))
        }
    }

    /// Takes a serialized `FunctionDef`. Adding the same one again counts a reference.
    pub fn add_function(&self, definition: &[u8]) -> Result<()> {
        // SAFETY: the call copies the bytes.
        checked(|status| unsafe {
            (c().TFE_ContextAddFunctionDef)(self.0, definition.as_ptr(), definition.len(), status)
        })
    }

    pub fn remove_function(&self, name: &str) -> Result<()> {
        let name = c_string(name);
        // SAFETY: the name outlives the call.
        checked(|status| unsafe { (c().TFE_ContextRemoveFunction)(self.0, name.as_ptr(), status) })
    }

    /// Runs an op or a function that has this many results. Attributes are serialized `AttrValue`s.
    pub fn execute(
        &self,
        name: &str,
        attributes: &[(&CStr, &[u8])],
        inputs: &[&Handle],
        results: usize,
    ) -> Result<Vec<Handle>> {
        let (mut handles, mut count) = (vec![null_mut(); results], results as c_int);
        let name = c_string(name);
        // SAFETY: all that the op is given outlives it, and it writes at most `count` handles.
        unsafe {
            let op = Op(checked(|status| (c().TFE_NewOp)(self.0, name.as_ptr(), status))?);
            checked(|status| (c().TFE_OpSetDevice)(op.0, CPU.as_ptr(), status))?;
            for (name, value) in attributes {
                let set = c().TFE_OpSetAttrValueProto;
                checked(|status| set(op.0, name.as_ptr(), value.as_ptr(), value.len(), status))?;
            }
            for input in inputs {
                checked(|status| (c().TFE_OpAddInput)(op.0, input.0, status))?;
            }
            checked(|status| (c().TFE_Execute)(op.0, handles.as_mut_ptr(), &mut count, status))?;
        }
        Ok(handles.into_iter().take(count as usize).map(Handle).collect())
    }

    /// A serialized HLO module for a function and these arguments.
    pub fn lower(&self, function: &str, arguments: &[&Handle]) -> Result<Vec<u8>> {
        let arguments = arguments.iter().map(|handle| handle.0).collect_vec();
        // SAFETY: every handle here is of a tensor on the CPU.
        unsafe { internals::lower(self.0, CPU, function, &arguments) }
    }
}
