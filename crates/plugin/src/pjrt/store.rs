//! The key-value store that the framework shares between a job's processes.

use std::ffi::c_void;
use std::ptr::null;
use std::time::Duration;

use millstream::{Error, Result};
use millstream_cluster::Store;
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use super::abi::{List, Shared, Text, Versioned, text};
use super::status::{CreateStatus, Status};

type Callback<Arguments> = unsafe extern "C" fn(&mut Versioned<Arguments>) -> *mut Status;

#[repr(C)]
pub struct Callbacks {
    get: Option<Callback<Get>>,
    get_context: *mut c_void,
    put: Option<Callback<Put>>,
    put_context: *mut c_void,
}

#[repr(C)]
struct Get {
    key: Text,
    milliseconds: i32,
    create_status: &'static CreateStatus,
    context: *mut c_void,
    value: List<u8>,
    free: Option<unsafe extern "C" fn(*const u8)>,
}

#[repr(C)]
struct Put {
    key: Text,
    value: List<u8>,
    create_status: &'static CreateStatus,
    context: *mut c_void,
}

/// The stores that living clients have lent. They all lead to one place.
pub struct KeyValueStore(RwLock<Vec<Lent>>);

pub static STORE: KeyValueStore = KeyValueStore(RwLock::new(Vec::new()));

struct Lent {
    get: (Callback<Get>, Shared<c_void>),
    put: (Callback<Put>, Shared<c_void>),
}

impl KeyValueStore {
    /// Returns what to pass to `give_back`.
    ///
    /// # Safety
    /// The callbacks must work until then.
    pub unsafe fn borrow(&self, callbacks: &Callbacks) -> Result<usize> {
        let Callbacks { get: Some(get), get_context, put: Some(put), put_context } = *callbacks
        else {
            return Err(Error::Invalid("several processes need a key-value store".into()));
        };
        self.0
            .write()
            .push(Lent { get: (get, Shared(get_context)), put: (put, Shared(put_context)) });
        Ok(get_context.addr())
    }

    pub fn give_back(&self, loan: usize) {
        self.0.write().retain(|lent| lent.get.1.get().addr() != loan);
    }

    fn newest(&self) -> Result<MappedRwLockReadGuard<'_, Lent>> {
        let newest = RwLockReadGuard::try_map(self.0.read(), |all| all.last());
        newest.map_err(|_| unreachable("the client is closed".into()))
    }
}

fn unreachable(why: String) -> Error {
    Error::Unavailable(format!("cannot meet the other processes: {why}"))
}

impl Store for KeyValueStore {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        let lent = self.newest()?;
        let (put, context) = (lent.put.0, lent.put.1.get());
        let fields =
            Put { key: text(key), value: List::of(value), create_status: &Status::CREATE, context };
        // SAFETY: the callback is alive, and returns null or a status that `CREATE` made.
        unsafe { Status::take(put(&mut Versioned::new(null(), fields))) }.map_err(unreachable)
    }

    fn get(&self, key: &str, limit: Duration) -> Result<Vec<u8>> {
        let lent = self.newest()?;
        let fields = Get {
            key: text(key),
            milliseconds: limit.as_millis().try_into().unwrap_or(i32::MAX),
            create_status: &Status::CREATE,
            context: lent.get.1.get(),
            value: List::EMPTY,
            free: None,
        };
        let mut arguments = Versioned::new(null(), fields);
        // SAFETY: as for `put`. The value is valid until it is freed.
        unsafe {
            Status::take(lent.get.0(&mut arguments)).map_err(unreachable)?;
            let Get { value, free, .. } = arguments.fields;
            let copy = value.get().to_vec();
            free.inspect(|free| free(value.start));
            Ok(copy)
        }
    }
}
