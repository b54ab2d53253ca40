//! Loads the MPI whose launcher started this process. Open MPI and MPICH's family are known.

use std::ffi::{c_int, c_void};

use libloading::Library;
use millstream_runtime::{Error, Result};

/// Open MPI's handles are pointers. MPICH's are ints, which pass as the low half of one.
pub type Handle = usize;

/// Room for either's `MPI_Status`.
pub type Status = [u64; 8];

/// The type of both `MPI_Isend` and `MPI_Irecv`.
pub type Post =
    unsafe extern "C" fn(*mut c_void, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;

/// A variable that a launcher sets, and the libraries that go with it.
const LAUNCHERS: [(&str, &[&str]); 3] = [
    ("OMPI_COMM_WORLD_RANK", &["libmpi.so.40", "libmpi.40.dylib"]),
    ("PMI_RANK", &["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"]),
    ("PMIX_RANK", &["libmpi.so.40", "libmpi.so.12", "libmpich.so.12"]),
];

pub struct Functions {
    pub initialized: unsafe extern "C" fn(*mut c_int) -> c_int,
    pub finalized: unsafe extern "C" fn(*mut c_int) -> c_int,
    pub init_thread: unsafe extern "C" fn(*mut c_void, *mut c_void, c_int, *mut c_int) -> c_int,
    pub query_thread: unsafe extern "C" fn(*mut c_int) -> c_int,
    pub finalize: unsafe extern "C" fn() -> c_int,
    pub comm_dup: unsafe extern "C" fn(Handle, *mut Handle) -> c_int,
    pub comm_rank: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    pub comm_set_errhandler: unsafe extern "C" fn(Handle, Handle) -> c_int,
    pub send: Post,
    pub receive: Post,
    pub test: unsafe extern "C" fn(*mut Handle, *mut c_int, *mut Status) -> c_int,
    pub cancel: unsafe extern "C" fn(*mut Handle) -> c_int,
    pub world: Handle,
    pub byte: Handle,
    pub errors_return: Handle,
    pub any_source: c_int,
}

#[cfg(unix)]
fn open(name: &str) -> Option<Library> {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
    // SAFETY: loading MPI runs only its own initialisers. Its plugins need its symbols to be global.
    unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }.ok().map(Into::into)
}

#[cfg(not(unix))]
fn open(_: &str) -> Option<Library> {
    None
}

pub fn load() -> Result<Functions> {
    let launcher = LAUNCHERS.iter().find(|(variable, _)| std::env::var_os(variable).is_some());
    let unlaunched = "several processes need MPI, so start them with mpirun or srun --mpi=pmix";
    let (_, names) = launcher.ok_or_else(|| Error::Unavailable(unlaunched.into()))?;
    let missing =
        || format!("several processes need MPI, but {} is not on the library path", names[0]);
    let library = names.iter().find_map(|name| open(name));
    let library: &Library = Box::leak(library.ok_or_else(|| Error::Unavailable(missing()))?.into());

    /// # Safety
    /// The symbol must be a `T`.
    unsafe fn get<T: Copy>(library: &Library, name: &str) -> Result<T> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { library.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::Unavailable(format!("MPI lacks {name}")))
    }
    // SAFETY: the types are those of the MPI standard, and the library is never unloaded.
    unsafe {
        let address = |name| get::<*const c_void>(library, name).map(|it| it as Handle);
        let (world, byte, errors_return, any_source) = match address("ompi_mpi_comm_world") {
            Ok(world) => (world, address("ompi_mpi_byte")?, address("ompi_mpi_errors_return")?, -1),
            Err(_) => (0x4400_0000, 0x4c00_010d, 0x5400_0001, -2),
        };
        Ok(Functions {
            initialized: get(library, "MPI_Initialized")?,
            finalized: get(library, "MPI_Finalized")?,
            init_thread: get(library, "MPI_Init_thread")?,
            query_thread: get(library, "MPI_Query_thread")?,
            finalize: get(library, "MPI_Finalize")?,
            comm_dup: get(library, "MPI_Comm_dup")?,
            comm_rank: get(library, "MPI_Comm_rank")?,
            comm_set_errhandler: get(library, "MPI_Comm_set_errhandler")?,
            send: get(library, "MPI_Isend")?,
            receive: get(library, "MPI_Irecv")?,
            test: get(library, "MPI_Test")?,
            cancel: get(library, "MPI_Cancel")?,
            world,
            byte,
            errors_return,
            any_source,
        })
    }
}

/// `action` completes "MPI could not ...".
pub fn check(code: c_int, action: &str) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(Error::Peer(format!("MPI could not {action} (error {code})")))
    }
}

/// What a call writes through its pointer.
pub fn output<T: Default>(action: &str, call: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    let mut value = T::default();
    check(call(&mut value), action).map(|()| value)
}
