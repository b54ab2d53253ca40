//! How calls cross from C: argument structs, lists, ownership, and the barrier that stops panics.

use std::ffi::c_void;
use std::ptr;

use millstream::{Error, Result};

use super::status::Status;

/// Every function of the table. Callers ignore the result of those that return nothing.
pub type Entry = unsafe extern "C" fn(*mut c_void) -> *mut Status;

/// A struct whose size says which of its fields the caller knows.
#[repr(C)]
pub struct Versioned<T> {
    size: usize,
    extensions: *const c_void,
    pub fields: T,
}

impl<T> Versioned<T> {
    pub const fn new(extensions: *const c_void, fields: T) -> Self {
        Self { size: size_of::<Self>(), extensions, fields }
    }

    /// # Safety
    /// `this` must point to a struct that is as large as it says, and that begins as `Self` does.
    pub unsafe fn open<'a>(this: *mut Self) -> Result<&'a mut T> {
        // SAFETY: the size is read first, and the rest only once it is known to be there. The
        // size that C gives leaves out the padding at the end.
        unsafe {
            if (*this).size.next_multiple_of(align_of::<Self>()) < size_of::<Self>() {
                return Err(Error::Unsupported("a PJRT caller as old as this one".into()));
            }
            Ok(&mut (*this).fields)
        }
    }
}

/// A pointer and a count, in that order.
#[repr(C)]
#[derive(Debug)]
pub struct List<T> {
    pub start: *const T,
    pub length: usize,
}

impl<T> List<T> {
    pub const EMPTY: Self = Self { start: ptr::null(), length: 0 };

    /// The items must stay where they are for as long as C may look at them.
    pub const fn of(items: &[T]) -> Self {
        Self { start: items.as_ptr(), length: items.len() }
    }

    /// # Safety
    /// The items must be valid and unchanged during `'a`. An empty list may have any pointer.
    pub unsafe fn get<'a>(&self) -> &'a [T] {
        if self.length == 0 {
            &[]
        } else {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(self.start, self.length) }
        }
    }
}

pub type Text = List<u8>;

pub const fn text(text: &str) -> Text {
    List::of(text.as_bytes())
}

/// A count and a pointer, in that order.
#[repr(C)]
pub struct Counted<T> {
    pub length: usize,
    pub start: *const T,
}

impl<T> Counted<T> {
    pub const fn of(items: &[T]) -> Self {
        Self { length: items.len(), start: items.as_ptr() }
    }
}

/// A list that the caller frees by passing `owner` to `free`.
#[repr(C)]
pub struct Owned<T> {
    items: List<T>,
    owner: *mut Vec<T>,
    free: unsafe extern "C" fn(*mut Vec<T>),
}

impl<T> From<Vec<T>> for Owned<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items: List::of(&items), owner: hand_over(items), free }
    }
}

/// Gives C an object that it must `free`.
pub fn hand_over<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// # Safety
/// `object` must be null, or come from `hand_over` and not be used again.
pub unsafe extern "C" fn free<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(object) });
    }
}

/// Runs `work` on an argument struct, and turns its error or its panic into a status.
///
/// # Safety
/// As for [`Versioned::open`].
pub unsafe fn call<T>(
    arguments: *mut c_void,
    work: impl FnOnce(&mut T) -> Result<()>,
) -> *mut Status {
    // SAFETY: the caller's promise.
    Status::of(Error::catch(|| work(unsafe { Versioned::open(arguments.cast()) }?)))
}

pub fn nothing(_: &mut ()) -> Result<()> {
    Ok(())
}

#[repr(C)]
struct Query<'a, Subject, Answer> {
    subject: Option<&'a Subject>,
    answer: Answer,
}

/// Serves the commonest kind of function, whose arguments are an object and then its results.
///
/// # Safety
/// `arguments` must be of that kind, and the object must be alive.
pub unsafe fn query<Subject, Answer>(
    arguments: *mut c_void,
    ask: impl FnOnce(&Subject) -> Result<Answer>,
) -> *mut Status {
    // SAFETY: the caller's promise. The answer's old contents are neither read nor dropped.
    unsafe {
        call(arguments, |query: &mut Query<Subject, Answer>| {
            let subject =
                query.subject.ok_or_else(|| Error::Invalid("a null PJRT object".into()))?;
            ptr::write(&raw mut query.answer, ask(subject)?);
            Ok(())
        })
    }
}

/// As `query`, for statistics: the caller's fields beyond those that are answered become zero.
///
/// # Safety
/// As for `query`.
pub unsafe fn statistics<Subject, Answer>(
    arguments: *mut c_void,
    ask: impl FnOnce(&Subject) -> Result<Answer>,
) -> *mut Status {
    let known = size_of::<Versioned<Query<Subject, Answer>>>();
    // SAFETY: the struct is as large as its first field says.
    unsafe {
        let size = arguments.cast::<usize>().read();
        if size > known {
            arguments.cast::<u8>().add(known).write_bytes(0, size - known);
        }
        query(arguments, ask)
    }
}

/// Serves the functions whose only argument is an object to destroy.
///
/// # Safety
/// `arguments` must be of that kind, and the object as for `free`.
pub unsafe fn destroy<T>(arguments: *mut c_void) -> *mut Status {
    // SAFETY: the caller's promise.
    unsafe {
        call(arguments, |object: &mut *mut T| {
            if !object.is_null() {
                drop(Box::from_raw(*object));
            }
            Ok(())
        })
    }
}

/// A pointer that PJRT allows any thread to use.
#[repr(transparent)]
pub struct Shared<T>(pub *mut T);

// SAFETY: see the type's comment.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: see the type's comment.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn get(&self) -> *mut T {
        self.0
    }
}

/// Makes an entry of a table. The table's order is what ties each to the right argument struct.
macro_rules! entry {
    (destroy $object:ty) => {
        $crate::pjrt::abi::entry!(|arguments| $crate::pjrt::abi::destroy::<$object>(arguments))
    };
    (call $work:path) => {
        $crate::pjrt::abi::entry!(|arguments| $crate::pjrt::abi::call(arguments, |all| $work(all)))
    };
    ($kind:ident $work:expr) => {
        $crate::pjrt::abi::entry!(|arguments| $crate::pjrt::abi::$kind(arguments, $work))
    };
    (|$arguments:ident| $body:expr) => {{
        unsafe extern "C" fn entry(
            $arguments: *mut std::ffi::c_void,
        ) -> *mut $crate::pjrt::status::Status {
            // SAFETY: the caller passes the arguments that the header gives for this slot.
            unsafe { $body }
        }
        entry
    }};
}
pub(crate) use entry;
