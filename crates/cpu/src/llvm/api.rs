//! The few LLVM functions that turn text into machine code, under either of their two names: those
//! of LLVM's own C API, and those of llvmlite's library, which hides that API.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::Output;

pub(super) type Handle = *mut c_void;
type Text = *const c_char;
/// LLVM's message, if a call fails.
type Outcome<T> = Result<T, String>;

/// Declares a table of functions, each with its name in the library.
macro_rules! functions {
    ($table:ident { $($field:ident: fn($($argument:ty),*) $(-> $result:ty)?,)* }) => {
        struct $table {
            $($field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }
    };
}

functions!(Common {
    create_context: fn() -> Handle,
    dispose_context: fn(Handle),
    dispose_module: fn(Handle),
    dispose_message: fn(Text),
    buffer_start: fn(Handle) -> *const u8,
    buffer_size: fn(Handle) -> usize,
    dispose_buffer: fn(Handle),
});

functions!(Standard {
    target: fn(Text, *mut Handle, *mut Text) -> c_int,
    create_machine: fn(Handle, Text, Text, Text, c_int, c_int, c_int) -> Handle,
    wrap_text: fn(Text, usize, Text, c_int) -> Handle,
    parse: fn(Handle, Handle, *mut Handle, *mut Text) -> c_int,
    verify: fn(Handle, c_int, *mut Text) -> c_int,
    emit: fn(Handle, Handle, c_int, *mut Text, *mut Handle) -> c_int,
});

functions!(Lite {
    target: fn(Text, *mut Text) -> Handle,
    create_machine: fn(Handle, Text, Text, Text, c_int, Text, Text, c_int, c_int, Text) -> Handle,
    parse: fn(Handle, Text, *mut Text) -> Handle,
    verify: fn(Handle, *mut Text) -> bool,
    emit: fn(Handle, Handle, c_int, *mut Text) -> Handle,
});

enum Flavour {
    Standard(Standard),
    Lite(Lite),
}

pub(super) struct Api {
    common: Common,
    flavour: Flavour,
    pub major_version: u32,
}

/// The major versions whose IR and functions are known to fit.
const VERSIONS: std::ops::RangeInclusive<u32> = 20..=23;

/// Looks a function up, as the type that the caller's context gives.
///
/// # Safety
/// That must be its type.
unsafe fn find<F: Copy>(library: &'static Library, name: &str) -> Outcome<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get::<F>(name).map(|symbol| *symbol).map_err(|_| format!("it lacks {name}")) }
}

impl Api {
    /// Finds the functions and registers the targets.
    ///
    /// # Safety
    /// The library must be LLVM's or llvmlite's, if it has their names.
    pub unsafe fn new(library: &'static Library) -> Outcome<Self> {
        // SAFETY: the types are those of `llvm-c` and of llvmlite's bindings, in `VERSIONS`.
        unsafe {
            let initialize =
                |name: &str| find::<unsafe extern "C" fn()>(library, name).map(|f| f());
            let lite = find::<unsafe extern "C" fn() -> c_uint>(library, "LLVMPY_GetVersionInfo");
            let mut major_version = 0;
            if let Ok(version) = lite {
                major_version = version() >> 16;
            } else {
                type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
                find::<GetVersion>(library, "LLVMGetVersion")?(&mut major_version, &mut 0, &mut 0);
            }
            if !VERSIONS.contains(&major_version) {
                let (oldest, newest) = VERSIONS.into_inner();
                return Err(format!("it is LLVM {major_version}, not {oldest} to {newest}"));
            }

            let pick = |standard, other| if lite.is_ok() { other } else { standard };
            let common = Common {
                create_context: find(library, pick("LLVMContextCreate", "LLVMPY_ContextCreate"))?,
                dispose_context: find(
                    library,
                    pick("LLVMContextDispose", "LLVMPY_ContextDispose"),
                )?,
                dispose_module: find(library, pick("LLVMDisposeModule", "LLVMPY_DisposeModule"))?,
                dispose_message: find(library, pick("LLVMDisposeMessage", "LLVMPY_DisposeString"))?,
                buffer_start: find(library, pick("LLVMGetBufferStart", "LLVMPY_GetBufferStart"))?,
                buffer_size: find(library, pick("LLVMGetBufferSize", "LLVMPY_GetBufferSize"))?,
                dispose_buffer: find(
                    library,
                    pick("LLVMDisposeMemoryBuffer", "LLVMPY_DisposeMemoryBuffer"),
                )?,
            };
            let flavour = if lite.is_ok() {
                for part in ["TargetInfos", "Targets", "TargetMCs", "AsmPrinters"] {
                    initialize(&format!("LLVMPY_InitializeAll{part}"))?;
                }

                Flavour::Lite(Lite {
                    target: find(library, "LLVMPY_GetTargetFromTriple")?,
                    create_machine: find(library, "LLVMPY_CreateTargetMachine")?,
                    parse: find(library, "LLVMPY_ParseAssembly")?,
                    verify: find(library, "LLVMPY_VerifyModule")?,
                    emit: find(library, "LLVMPY_TargetMachineEmitToMemory")?,
                })
            } else {
                for target in ["X86", "AArch64"] {
                    for part in ["TargetInfo", "Target", "TargetMC", "AsmPrinter"] {
                        initialize(&format!("LLVMInitialize{target}{part}"))?;
                    }
                }
                Flavour::Standard(Standard {
                    target: find(library, "LLVMGetTargetFromTriple")?,
                    create_machine: find(library, "LLVMCreateTargetMachine")?,
                    wrap_text: find(library, "LLVMCreateMemoryBufferWithMemoryRange")?,
                    parse: find(library, "LLVMParseIRInContext")?,
                    verify: find(library, "LLVMVerifyModule")?,
                    emit: find(library, "LLVMTargetMachineEmitToMemoryBuffer")?,
                })
            };
            #[cfg(target_os = "linux")]
            super::pages::release_read_only(common.create_context as usize);
            Ok(Self { common, flavour, major_version })
        }
    }

    /// A target machine for position-independent code, which is never freed.
    pub fn create_machine(
        &self,
        triple: &str,
        (processor, features): (&str, &str),
        level: c_int,
    ) -> Outcome<Handle> {
        const RELOC_PIC: c_int = 2;
        const CODE_MODEL_SMALL: c_int = 3;
        let owned = [triple, processor, features].map(|text| CString::new(text).expect("no NUL"));
        let [triple, cpu, features] = [0, 1, 2].map(|index| owned[index].as_ptr());
        let mut message = null();
        // SAFETY: the strings outlive the calls, and a machine is made only for a target that exists.
        let machine = unsafe {
            match &self.flavour {
                Flavour::Standard(api) => {
                    let mut target = null_mut();
                    (api.target)(triple, &mut target, &mut message);
                    let target = self.checked(target, message)?;
                    let (reloc, model) = (RELOC_PIC, CODE_MODEL_SMALL);
                    (api.create_machine)(target, triple, cpu, features, level, reloc, model)
                }
                Flavour::Lite(api) => {
                    let target = (api.target)(triple, &mut message);
                    let target = self.checked(target, message)?;
                    let [reloc, model, abi] = [c"pic", c"small", c""].map(CStr::as_ptr);
                    (api.create_machine)(
                        target, triple, cpu, features, level, reloc, model, 0, 0, abi,
                    )
                }
            }
        };
        self.checked(machine, null())
    }

    /// Compiles a module to an object file, or else to assembly.
    ///
    /// # Safety
    /// `machine` is from `create_machine`, and no other thread is using it.
    pub unsafe fn compile(&self, machine: Handle, text: &CStr, output: Output) -> Outcome<Vec<u8>> {
        let Common { buffer_start, buffer_size, .. } = self.common;
        // SAFETY: each handle is used while it lives and disposed of once, the context last.
        unsafe {
            let context = (self.common.create_context)();
            let output = self.parse(context, text).and_then(|module| {
                let verified =
                    if output == Output::VerifiedObject { self.verify(module) } else { Ok(()) };
                let buffer =
                    verified.and_then(|()| self.emit(machine, module, output != Output::Assembly));
                (self.common.dispose_module)(module);
                let buffer = buffer?;
                let output = std::slice::from_raw_parts(buffer_start(buffer), buffer_size(buffer));
                let output = output.to_vec();
                (self.common.dispose_buffer)(buffer);
                Ok(output)
            });
            (self.common.dispose_context)(context);
            output
        }
    }

    unsafe fn parse(&self, context: Handle, text: &CStr) -> Outcome<Handle> {
        let (mut module, mut message) = (null_mut(), null());
        // SAFETY: the text ends in NUL and outlives the call. Parsing consumes its wrapper.
        unsafe {
            match &self.flavour {
                Flavour::Standard(api) => {
                    let source =
                        (api.wrap_text)(text.as_ptr(), text.count_bytes(), c"source".as_ptr(), 1);
                    (api.parse)(context, source, &mut module, &mut message);
                }
                Flavour::Lite(api) => module = (api.parse)(context, text.as_ptr(), &mut message),
            }
        }
        self.checked(module, message)
    }

    unsafe fn verify(&self, module: Handle) -> Outcome<()> {
        const RETURN_STATUS: c_int = 2;
        let mut message = null();
        // SAFETY: the module is live.
        let is_broken = unsafe {
            match &self.flavour {
                Flavour::Standard(api) => (api.verify)(module, RETURN_STATUS, &mut message) != 0,
                Flavour::Lite(api) => (api.verify)(module, &mut message),
            }
        };
        // A sound module has an empty message.
        self.checked(null_mut(), message).err().filter(|_| is_broken).map_or(Ok(()), Err)
    }

    unsafe fn emit(&self, machine: Handle, module: Handle, object: bool) -> Outcome<Handle> {
        let (mut buffer, mut message) = (null_mut(), null());
        // SAFETY: both handles are live. In both flavours 0 asks for assembly and 1 for an object.
        unsafe {
            match &self.flavour {
                Flavour::Standard(api) => {
                    (api.emit)(machine, module, object.into(), &mut message, &mut buffer);
                }
                Flavour::Lite(api) => {
                    buffer = (api.emit)(machine, module, object.into(), &mut message)
                }
            }
        }
        self.checked(buffer, message)
    }

    /// Takes what a call left: a handle, or a message that LLVM allocated.
    fn checked(&self, handle: Handle, message: Text) -> Outcome<Handle> {
        if message.is_null() {
            return if handle.is_null() { Err("LLVM gave no reason".into()) } else { Ok(handle) };
        }
        // SAFETY: it is a C string that we own.
        unsafe {
            let text = CStr::from_ptr(message).to_string_lossy().into_owned();
            (self.common.dispose_message)(message);
            Err(text)
        }
    }
}
