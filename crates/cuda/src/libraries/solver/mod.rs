//! Factorisations of large matrices in cuSOLVER. As in `classic`, routines are called by name
//! through one signature.

mod kernels;
pub mod recipe;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use libloading::Library;
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;

use self::kernels::{Launch, STATUS_BYTES};
use self::recipe::{Argument, Recipe};
use super::classic::letter_of;
use super::{Routine, WORKSPACE_ALIGNMENT, find, scratch_for, workspace_in};
use crate::driver::{Event, Stream};
use crate::functions::{Compiler, Function};
use crate::gate::Pass;
use crate::memory::Address;

const MOST_ARGUMENTS: usize = 16;

#[rustfmt::skip]
type Entry = unsafe extern "C" fn(
    u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
) -> i32;

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let load = || {
        // Windows does not look for these beside it, and CUDA 12's wheels have a folder each.
        [find::CUBLAS_LT, find::CUBLAS, find::JIT_LINK, find::CUSPARSE]
            .into_iter()
            .for_each(find::preload);
        find::open(find::CUSOLVER)
    };
    LIBRARY.get_or_init(load).as_ref()
}

fn entry(name: &str) -> Option<Entry> {
    // SAFETY: each integer argument has a register or a slot of 64 bits, and a function ignores those
    // past its own.
    unsafe { library()?.get::<Entry>(format!("cusolverDn{name}").as_bytes()) }.ok().map(|it| *it)
}

/// # Safety
///
/// The arguments are those that the function declares, and a context is current.
unsafe fn call(name: &str, arguments: impl IntoIterator<Item = u64>) -> Result<()> {
    let function = entry(name).ok_or_else(|| Error::Device(format!("cuSOLVER has no {name}")))?;
    let mut arguments = arguments.into_iter();
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p]: [_; MOST_ARGUMENTS] =
        std::array::from_fn(|_| arguments.next().unwrap_or(0));
    // SAFETY: the caller's promise.
    match unsafe { function(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p) } {
        0 => Ok(()),
        status => Err(Error::Device(format!("cuSOLVER could not run {name}: status {status}"))),
    }
}

/// One of cuSOLVER's objects, by what follows `Create` and `Destroy` in the names of its functions.
struct Object {
    kind: &'static str,
    address: u64,
}

impl Object {
    fn new(kind: &'static str) -> Option<Self> {
        let mut raw: *mut c_void = null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call(&format!("Create{kind}"), [&raw mut raw as u64]) }.ok()?;
        Some(Self { kind, address: raw as u64 })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        _ = unsafe { call(&format!("Destroy{}", self.kind), [self.address]) };
    }
}

pub struct Solver {
    jacobi_settings: Object,
    handle: Object,
    /// The end of the handle's last call. It has memory of its own, which no two streams may share.
    last_use: Mutex<Option<Event>>,
}

pub struct Planned {
    solver: Arc<Solver>,
    recipe: Recipe,
    name: String,
    /// For the recipe's launches, in order.
    functions: Vec<Arc<Function>>,
    workspace_elements: usize,
}

impl Solver {
    /// The context is current.
    pub fn load() -> Option<Arc<Self>> {
        let (handle, jacobi_settings) = (Object::new("")?, Object::new("GesvdjInfo")?);
        Some(Arc::new(Self { handle, jacobi_settings, last_use: Mutex::default() }))
    }

    pub fn plan(self: &Arc<Self>, recipe: Recipe, compiler: &Compiler) -> Option<Planned> {
        let name = format!("{}{}", letter_of(recipe.dtype)?, recipe.call.name);
        let mut elements = 0_i32;
        let values = self.values(&recipe.call.query, |_| 0, [0, &raw mut elements as u64]);
        let locked = self.last_use.lock();
        // SAFETY: the handle is locked. A query reads no buffer, and writes one i32.
        unsafe { call(&format!("{name}_bufferSize"), values) }.ok()?;
        drop(locked);
        let launches = recipe.before.iter().chain(&recipe.after);
        let kernels = launches.map(|(launch, _)| launch.kernel.clone()).collect_vec();
        let (functions, workspace_elements) =
            (compiler.functions(&kernels).ok()?, elements.try_into().ok()?);
        Some(Planned { solver: self.clone(), recipe, name, functions, workspace_elements })
    }

    fn values(
        &self,
        arguments: &[Argument],
        buffer: impl Fn(usize) -> Address,
        [workspace, size]: [u64; 2],
    ) -> Vec<u64> {
        let values = arguments.iter().map(|argument| match *argument {
            Argument::Number(number) => number as u64,
            Argument::Buffer(which) => buffer(which),
            Argument::Workspace => workspace,
            Argument::WorkspaceSize => size,
            Argument::JacobiSettings => self.jacobi_settings.address,
        });
        std::iter::once(self.handle.address).chain(values).collect()
    }
}

impl Planned {
    /// Where in the scratch memory the status and each temporary start, and then the workspace.
    fn offsets(&self) -> Vec<usize> {
        let mut offsets = vec![0];
        for bytes in &self.recipe.buffers[self.recipe.status..] {
            offsets.push(offsets[offsets.len() - 1] + bytes.next_multiple_of(WORKSPACE_ALIGNMENT));
        }
        offsets
    }
}

impl Routine for Planned {
    fn scratch_bytes(&self) -> usize {
        let temporaries = self.offsets().pop().unwrap_or(0);
        scratch_for(temporaries + self.workspace_elements * self.recipe.dtype.bytes())
    }

    fn may_synchronize(&self) -> bool {
        true
    }

    fn enqueue(&self, stream: &Stream, addresses: &[Address]) -> Result<()> {
        let Self { solver, recipe, .. } = self;
        let (scratch, offsets) = (workspace_in(addresses.last()), self.offsets());
        let mut last_use = solver.last_use.lock();
        // It loads its kernels when they are first wanted.
        let _pass = Pass::for_blocking_call();
        last_use.iter().try_for_each(|event| stream.wait_for(event))?;
        // SAFETY: the handle is alive and locked.
        unsafe { call("SetStream", [solver.handle.address, stream.raw() as u64]) }?;
        for item in 0..recipe.batch {
            let buffer = |which: usize| match which.checked_sub(recipe.status) {
                Some(temporary) => scratch + offsets[temporary] as u64,
                None => addresses[which] + (item * recipe.buffers[which]) as u64,
            };
            let mut functions = self.functions.iter();
            let mut run = |launches: &[(Launch, [usize; 3])]| {
                launches.iter().zip(&mut functions).try_for_each(|((launch, buffers), function)| {
                    let arguments = launch.arguments.iter().map(|&it| it as u64);
                    let values = buffers.map(buffer).into_iter().chain(arguments).collect_vec();
                    function.launch(stream, launch.groups as u32, &values)
                })
            };
            stream.clear(buffer(recipe.status), STATUS_BYTES)?;
            run(&recipe.before)?;
            let workspace = [buffer(recipe.buffers.len()), self.workspace_elements as u64];
            // SAFETY: the plan gave memory of the sizes that the recipe and the query described.
            unsafe { call(&self.name, solver.values(&recipe.call.arguments, buffer, workspace)) }?;
            run(&recipe.after)?;
        }
        *last_use = Some(stream.mark()?);
        Ok(())
    }
}
