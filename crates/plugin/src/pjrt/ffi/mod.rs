//! Runs the CPU and CUDA kernels that other libraries have registered with JAX, as XLA would call them.
//!
//! Structs here mirror those of XLA's `ffi/api/c_api.h`, versions 0.1 to 0.6.

mod card;
pub mod context;
mod exceptions;
mod frame;
mod registry;
mod services;
mod settings;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use itertools::Itertools;
use millstream::{Error, HostCall, HostCallback, Result};
use millstream_graph::TensorType;
use millstream_import::{Convention, ForeignCall};
use millstream_runtime::DeviceKernels;
use millstream_runtime::backend::ALIGNMENT;

pub use self::card::Card;
use self::frame::{Signature, Stage};
pub use self::registry::find_kernels_with;
use self::registry::{Entry, Function};
pub use self::services::Invocation;

pub fn has_kernel(target: &str) -> bool {
    // A failed lookup is reported when the kernel is wanted.
    !matches!(registry::find(target), Ok(None))
}

/// Serves the kernels' channels in one run.
pub struct Service {
    pub kernels: Arc<[Kernel]>,
    pub invocation: Invocation,
}

impl Service {
    fn kernel(&self, channel: i64) -> Option<&Kernel> {
        self.kernels.get(ForeignCall::position(channel)?)
    }

    /// Leaves the other channels to `others`.
    pub fn on_host(self: Arc<Self>, others: HostCallback) -> HostCallback {
        Arc::new(move |call: HostCall| match self.kernel(call.channel) {
            Some(kernel) => kernel.run_on_host(call, &self.invocation),
            None => others(call),
        })
    }
}

impl DeviceKernels for Service {
    fn aliases(&self, channel: i64) -> Option<&[Option<usize>]> {
        self.kernel(channel).filter(|it| it.is_for_cuda).map(|it| &it.call.aliases[..])
    }

    fn launch(&self, channel: i64, stream: usize, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        let kernel = self.kernel(channel).expect("the channel has a kernel");
        let [operands, results] =
            [inputs, outputs].map(|all| all.iter().map(|&at| at as *mut u8).collect_vec());
        self.invocation.card.iter().for_each(|card| card.use_stream(stream));
        // SAFETY: the addresses are those of the call's tensors.
        unsafe { kernel.run(&operands, &results, &self.invocation) }
    }
}

/// One call of a program, with the code that serves it.
pub struct Kernel {
    call: ForeignCall,
    code: Code,
    is_for_cuda: bool,
}

enum Code {
    Typed { stages: Vec<(Stage, Function)>, signature: Signature },
    Pointers { function: Function, version: u8, opaque: Vec<u8> },
}

impl Kernel {
    pub fn find(call: ForeignCall) -> Result<Self> {
        let (entry, is_for_cuda) = registry::find(&call.target)?.unzip();
        let code = match (entry, &call.convention) {
            (Some(Entry::Stages(stages)), Convention::Typed(settings)) => {
                Code::Typed { stages, signature: Signature::new(&call, settings)? }
            }
            (Some(Entry::Bare(function)), Convention::Pointers { version, opaque }) => {
                Code::Pointers { function, version: *version, opaque: opaque.clone() }
            }
            _ => {
                let target = &call.target;
                return Err(Error::Unsupported(format!(
                    "the custom call {target}, whose kernel was registered for another convention"
                )));
            }
        };
        Ok(Self { call, code, is_for_cuda: is_for_cuda == Some(true) })
    }

    /// Whether it is `buffer_callback`'s, and so may wait for anything.
    pub fn calls_python(&self) -> bool {
        self.call.target.starts_with("xla_buffer_python")
    }

    fn run_on_host(&self, tensors: HostCall, invocation: &Invocation) -> Result<()> {
        let HostCall { inputs, mut outputs, .. } = tensors;
        let mut copies = Vec::new();
        let mut aligned = |address: *mut u8, bytes: usize| {
            if address.addr().is_multiple_of(ALIGNMENT) {
                return address;
            }
            let mut copy = vec![Line([0; ALIGNMENT]); bytes.div_ceil(ALIGNMENT)];
            let start = copy.as_mut_ptr().cast();
            // SAFETY: both have this many bytes.
            unsafe { ptr::copy_nonoverlapping(address, start, bytes) };
            copies.push(copy);
            start
        };
        let mut operands: Vec<_> = inputs
            .iter()
            .map(|(_, bytes)| aligned(bytes.as_ptr().cast_mut(), bytes.len()))
            .collect();
        let mut results = Vec::with_capacity(outputs.len());
        for ((_, room), &alias) in outputs.iter_mut().zip(&self.call.aliases) {
            alias.inspect(|&operand| room.copy_from_slice(inputs[operand].1));
            let result = aligned(room.as_mut_ptr(), room.len());
            alias.inspect(|&operand| operands[operand] = result);
            results.push(result);
        }
        // SAFETY: the addresses are those of the call's tensors.
        unsafe { self.run(&operands, &results, invocation) }?;
        for ((_, room), result) in outputs.into_iter().zip(results) {
            if !ptr::eq(room.as_ptr(), result) {
                // SAFETY: the result is in one of `copies`.
                unsafe { ptr::copy_nonoverlapping(result, room.as_mut_ptr(), room.len()) };
            }
        }
        Ok(())
    }

    /// # Safety
    /// The addresses must be those of tensors of the call's types.
    unsafe fn run(
        &self,
        operands: &[*mut u8],
        results: &[*mut u8],
        invocation: &Invocation,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the library answers for its code.
        exceptions::catch(|| unsafe { self.invoke(operands, results, invocation) })
            .map_err(|why| Error::Invalid(format!("{} failed: {why}", self.call.target)))
    }

    /// # Safety
    /// As for `run`.
    unsafe fn invoke(
        &self,
        operands: &[*mut u8],
        results: &[*mut u8],
        invocation: &Invocation,
    ) -> Result<(), String> {
        let (function, version, opaque) = match &self.code {
            Code::Typed { stages, signature } => {
                // SAFETY: the caller's promise.
                return unsafe { signature.call(stages, operands, results, invocation) };
            }
            Code::Pointers { function, version, opaque } => (function, version, opaque),
        };
        let result: *const c_void = match results {
            &[only] => only.cast(),
            several => several.as_ptr().cast(),
        };
        // Room for an empty `std::optional<std::string>`, in any C++ library.
        let mut status = [0usize; 8];
        let failure = status.as_mut_ptr();
        // A CUDA kernel gets its stream, and then the operands and the results in one list.
        let card = invocation.card.as_ref().filter(|_| self.is_for_cuda);
        let both = card.map(|card| (card.stream() as *const c_void, [operands, results].concat()));
        let (first, second) = match &both {
            Some((stream, tensors)) => (*stream, tensors.as_ptr()),
            None => (result, operands.as_ptr()),
        };
        // SAFETY: each version has this signature, of which the first ignores the status.
        unsafe {
            if *version == 3 || self.is_for_cuda {
                let call: unsafe extern "C-unwind" fn(_, _, _, _, _) =
                    std::mem::transmute(function.0);
                call(first, second, opaque.as_ptr(), opaque.len(), failure);
            } else {
                let call: unsafe extern "C-unwind" fn(_, _, _) = std::mem::transmute(function.0);
                call(first, second, failure);
            }
        }
        if status == [0; 8] { Ok(()) } else { Err("it set its status".into()) }
    }
}

/// Kernels count on XLA's alignment, which a GPU's copies in the host's memory lack.
#[derive(Clone)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

/// The number of an element type, as in XLA's protos.
fn type_code(ty: &TensorType) -> Result<i32> {
    if (2..8).contains(&ty.dtype.bits()) {
        return Err(Error::Unsupported(format!("{} in another library's kernel", ty.dtype)));
    }
    Ok(millstream_import::primitive_type(ty.dtype))
}
