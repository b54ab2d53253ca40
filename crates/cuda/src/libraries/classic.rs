//! Calls the routines of cuBLAS's classic interface by name. All their arguments are integers or
//! addresses, so one signature serves.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cublas::sys::{self, cublasPointerMode_t as Mode, cublasStatus_t as Status};
use millstream_graph::DType;
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;

use super::{MOST_WORKSPACE, Owned, Routine, find, scratch_for, workspace_in};
use crate::driver::{Check, Stream, output};
use crate::memory::Address;

const MOST_ARGUMENTS: usize = 13;

#[rustfmt::skip]
type Function = unsafe extern "C" fn(
    sys::cublasHandle_t, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
) -> Status;

impl Check for Status {
    fn check(self, action: &str) -> Result<()> {
        match self {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Device(format!("cuBLAS could not {action}: {status:?}"))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A size, a stride, or a member of one of cuBLAS's enumerations.
    Number(i64),
    /// This many elements into one of the command's operands.
    Address { operand: usize, element: i64 },
    /// A scale of one. A call without this has its scales on the card.
    One,
}

/// Calls of one routine.
#[derive(Debug)]
pub struct Calls {
    /// Such as `gemm`, without the letter for its type.
    pub name: String,
    pub dtype: DType,
    /// The arguments of each, after the handle.
    pub lists: Vec<Vec<Argument>>,
    /// The elements of the last input that the output starts as.
    pub copied: usize,
}

/// A call's stream, workspace and place for scales are settings of the handle.
pub struct Classic(Mutex<Owned<sys::cublasContext, Status>>);

pub struct Planned {
    library: Arc<Classic>,
    function: Function,
    calls: Calls,
}

/// What a routine's name starts with for this type.
pub fn letter_of(dtype: DType) -> Option<char> {
    let types = [DType::F32, DType::F64, DType::C64, DType::C128];
    Some(['S', 'D', 'C', 'Z'][types.iter().position(|&it| it == dtype)?])
}

impl Classic {
    pub fn load() -> Option<Arc<Self>> {
        // It needs the first, and Windows does not look for that beside it.
        find::preload(find::CUBLAS_LT);
        find::preload(find::CUBLAS);
        // SAFETY: loading the library runs only its own initialisers, and a context is current.
        let handle = unsafe {
            sys::is_culib_present().then(|| output("start", |out| sys::cublasCreate_v2(out)))?
        };
        Some(Arc::new(Self(Mutex::new(Owned::new(handle.ok()?, sys::cublasDestroy_v2)))))
    }

    /// `None` if there is no such routine, or a number is too large for it.
    pub fn plan(self: &Arc<Self>, calls: Calls) -> Option<Planned> {
        let letter = letter_of(calls.dtype)?;
        let is_large =
            |it: &Argument| matches!(*it, Argument::Number(n) if i32::try_from(n).is_err());
        (!calls.lists.iter().flatten().any(is_large)).then_some(())?;
        let name = format!("cublas{letter}{}_v2", calls.name);
        // SAFETY: the library is loaded. Wherever CUDA runs, each integer argument has a register or
        // a slot of 64 bits, and a function ignores those past its own.
        let function = *unsafe { sys::culib().get::<Function>(name.as_bytes()) }.ok()?;
        Some(Planned { library: self.clone(), function, calls })
    }
}

impl Routine for Planned {
    fn scratch_bytes(&self) -> usize {
        scratch_for(MOST_WORKSPACE)
    }

    fn enqueue(&self, stream: &Stream, addresses: &[Address]) -> Result<()> {
        let Calls { name, dtype, lists, copied } = &self.calls;
        if let (1.., &[.., from, to, _]) = (copied, addresses) {
            stream.copy(from, to, copied * dtype.bytes())?;
        }
        let on_host = lists[0].contains(&Argument::One);
        let mode =
            if on_host { Mode::CUBLAS_POINTER_MODE_HOST } else { Mode::CUBLAS_POINTER_MODE_DEVICE };
        let locked = self.library.0.lock();
        let (handle, workspace) = (locked.raw(), workspace_in(addresses.last()) as *mut c_void);
        // SAFETY: the handle is alive and locked. Setting the stream resets the workspace.
        unsafe {
            sys::cublasSetStream_v2(handle, stream.raw().cast()).check("use a stream")?;
            sys::cublasSetWorkspace_v2(handle, workspace, MOST_WORKSPACE)
                .check("use its workspace")?;
            sys::cublasSetPointerMode_v2(handle, mode).check("find its scales")?;
        }
        let ones = (sys::float2 { x: 1.0, y: 0.0 }, sys::double2 { x: 1.0, y: 0.0 });
        let value = |argument: &Argument| match *argument {
            Argument::Number(number) => number as u64,
            Argument::Address { operand, element } => {
                addresses[operand].wrapping_add_signed(element * dtype.bytes() as i64)
            }
            Argument::One if dtype.real() == DType::F32 => &raw const ones.0 as u64,
            Argument::One => &raw const ones.1 as u64,
        };
        lists.iter().try_for_each(|list| {
            let [a, b, c, d, e, f, g, h, i, j, k, l, m]: [_; MOST_ARGUMENTS] =
                std::array::from_fn(|at| list.get(at).map_or(0, value));
            // SAFETY: the plan gave memory of the sizes described, and a host's scale is read at once.
            unsafe { (self.function)(handle, a, b, c, d, e, f, g, h, i, j, k, l, m) }
                .check(&format!("run {name}"))
        })
    }
}
