//! Loading LLVM touches the code of every target, about 25 MB that compiling never needs.

use std::ffi::{c_int, c_void};

/// Unmaps the read-only pages of the library that holds `address`. Those that are used again come
/// back from the system's cache of the file.
pub(super) fn release_read_only(address: usize) {
    // SAFETY: the callback has the documented type, and only compares its datum with addresses.
    unsafe { libc::dl_iterate_phdr(Some(visit), address as *mut c_void) };
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, address: *mut c_void) -> c_int {
    // SAFETY: the loader passes a library's description, with that many headers.
    let (base, headers) = unsafe {
        let info = &*info;
        (info.dlpi_addr, std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()))
    };
    let read_only = (headers.iter())
        .filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        .map(|header| ((base + header.p_vaddr) as usize, header.p_memsz as usize));
    if !read_only.clone().any(|(start, bytes)| (start..start + bytes).contains(&address.addr())) {
        return 0;
    }
    const LARGEST_PAGE: usize = 1 << 16;
    for (start, bytes) in read_only {
        let first = start.next_multiple_of(LARGEST_PAGE);
        let length = ((start + bytes) / LARGEST_PAGE * LARGEST_PAGE).saturating_sub(first);
        // SAFETY: the pages lie within a segment that is never written, so they equal the file's.
        unsafe { libc::madvise(first as *mut c_void, length, libc::MADV_DONTNEED) };
    }
    1
}
