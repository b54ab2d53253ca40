//! Resource variables on the device.

use std::ffi::c_int;
use std::sync::atomic::{AtomicIsize, Ordering};

use itertools::Itertools;

use super::internals::{
    TENSOR_BYTES, VAR_IS_INITIALIZED, VAR_MUTEX, VAR_REFERENCES, VAR_TENSOR, internals,
};
use super::status::checked;
use super::{Code, Context, Failure, Opaque, Result, Tensor};

/// A reference to a C++ `Var`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Variable(Opaque);

impl Variable {
    /// # Safety
    /// The kernel's input at this position must be a resource handle.
    pub unsafe fn of_input(context: &Context, position: usize) -> Result<Self> {
        let mut variable = std::ptr::null_mut();
        // SAFETY: the caller's promise. The look-up checks the resource's type and device.
        let found = checked(|status| unsafe {
            let handle = (internals().handle_from_input)(context.raw(), position as c_int);
            (internals().look_up_variable)(status, context.raw(), handle, &mut variable);
        });
        found.map(|()| Self(variable)).map_err(|failure| missing(&failure.message))
    }

    fn field(&self, offset: usize) -> Opaque {
        self.0.wrapping_byte_add(offset)
    }
}

fn missing(reason: &str) -> Failure {
    Failure {
        code: Code::FAILED_PRECONDITION,
        message: format!("Could not find variable: {reason}"),
    }
}

impl Drop for Variable {
    /// `RefCounted::Unref`, which is inline.
    fn drop(&mut self) {
        const DELETE: usize = 1;
        const NOTIFY_DELETED: usize = 2;
        // SAFETY: this holds one reference, and the last holder deletes the object.
        unsafe {
            let references = AtomicIsize::from_ptr(self.field(VAR_REFERENCES).cast());
            if references.fetch_sub(1, Ordering::AcqRel) == 1 {
                let methods = self.0.cast::<*const unsafe extern "C" fn(Opaque)>().read();
                methods.add(NOTIFY_DELETED).read()(self.0);
                methods.add(DELETE).read()(self.0);
            }
        }
    }
}

/// Holds the mutexes of some variables, which are then known by their positions among those.
pub struct Locks<'a> {
    variables: &'a [Variable],
    held: Vec<&'a Variable>,
}

impl<'a> Locks<'a> {
    /// Locks in the order of addresses, as TensorFlow's kernels do.
    pub fn acquire(variables: &'a [Variable]) -> Self {
        let held = variables.iter().sorted().dedup().collect_vec();
        for variable in &held {
            // SAFETY: the variable is alive.
            unsafe { (internals().lock)(variable.field(VAR_MUTEX)) }
        }
        Self { variables, held }
    }

    /// The first position of the same variable.
    pub fn first_position(&self, position: usize) -> usize {
        if self.held.len() == self.variables.len() {
            return position;
        }
        let is_same = |other| other == &self.variables[position];
        self.variables.iter().position(is_same).unwrap_or(position)
    }

    /// The value, and whether only the variable had it until now.
    pub fn read(&self, position: usize) -> Result<(Tensor, bool)> {
        let variable = &self.variables[position];
        // SAFETY: the mutex guards these fields.
        unsafe {
            if !variable.field(VAR_IS_INITIALIZED).cast::<bool>().read() {
                return Err(missing("it is not initialized"));
            }
            let is_unshared = (internals().is_unshared)(variable.field(VAR_TENSOR));
            Ok((Tensor::share(variable.field(VAR_TENSOR))?, is_unshared))
        }
    }

    /// Replaces the value. Tensors that were read earlier keep the old one.
    pub fn write(&self, position: usize, value: Tensor) {
        let variable = &self.variables[position];
        // SAFETY: the mutex guards these fields, and a `Tensor` does not point into itself.
        unsafe {
            let tensor = variable.field(VAR_TENSOR).cast::<[u8; TENSOR_BYTES]>();
            tensor.swap(value.object().cast());
        }
    }
}

impl Drop for Locks<'_> {
    fn drop(&mut self) {
        for variable in &self.held {
            // SAFETY: this thread locked it.
            unsafe { (internals().unlock)(variable.field(VAR_MUTEX)) }
        }
    }
}
