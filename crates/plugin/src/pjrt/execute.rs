//! Runs an executable. This is on the path of every call that a user makes.

use millstream::{Error, Event, Result};

use super::abi::{List, Versioned, hand_over};
use super::buffer::Buffer;
use super::executable::Handle;
use super::host::Callbacks;

#[repr(C)]
pub struct Options {
    callbacks: Callbacks,
    launch: i32,
    not_donated: List<i64>,
}

/// The lists of lists have an entry for each device.
#[repr(C)]
pub struct Execute<'a> {
    executable: &'a Handle,
    options: *mut Versioned<Options>,
    arguments: List<*const &'a Buffer>,
    argument_count: usize,
    results: *const *mut *mut Buffer,
    done: Option<&'a mut *mut Event>,
}

/// # Safety
/// The arguments must be as `PJRT_LoadedExecutable_Execute` requires.
pub unsafe fn execute(call: &mut Execute) -> Result<()> {
    let executable = call.executable;
    // SAFETY: the caller's promise.
    let (options, arguments) = unsafe { (Versioned::open(call.options)?, call.arguments.get()) };
    let &[start] = arguments else {
        return Err(Error::Unsupported("running on several devices".into()));
    };
    // SAFETY: the caller's promise.
    let (arguments, not_donated) =
        unsafe { (List { start, length: call.argument_count }.get(), options.not_donated.get()) };

    let mut contents = Vec::with_capacity(arguments.len());
    for argument in arguments {
        contents.push(argument.contents()?);
    }
    let mut is_kept = vec![false; if not_donated.is_empty() { 0 } else { arguments.len() }];
    for &parameter in not_donated {
        if let Some(kept) = is_kept.get_mut(parameter as usize) {
            *kept = true;
        }
    }
    // This leaves the runtime with the only handle, which is what lets it overwrite the memory.
    for &parameter in &executable.donated {
        if let (Some(argument), None | Some(false)) =
            (arguments.get(parameter), is_kept.get(parameter))
        {
            argument.delete()?;
        }
    }

    // SAFETY: the caller keeps its callbacks alive until the run is done.
    let host = executable.calls_host.then(|| unsafe { options.callbacks.serve() });
    let stream = executable.client.device.default_stream()?;
    let execution = executable.compiled.run_on(&stream, contents, host)?;
    for (position, (result, shape)) in
        execution.results.into_iter().zip(&executable.outputs).enumerate()
    {
        let result = Buffer::new(executable.client, shape.clone(), result);
        // SAFETY: the caller has room for each of the executable's outputs.
        unsafe { (*call.results).add(position).write(result) };
    }
    if let Some(done) = &mut call.done {
        **done = hand_over(execution.done);
    }
    Ok(())
}
