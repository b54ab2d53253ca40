//! Host memory for buffers, arenas and scratch areas.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;
use millstream_runtime::backend::{ALIGNMENT, Memory};

const HUGE_PAGE: usize = 2 << 20;
/// Large allocations start at different multiples of this within a huge page. Otherwise the arrays
/// that a kernel walks together would all compete for the same cache sets.
const STAGGER: usize = 4096 + 256;
const STAGGER_STEPS: usize = 16;

/// Memory that starts as zeros.
pub(crate) struct HostMemory {
    address: NonNull<u8>,
    source: Source,
}

enum Source {
    Heap(Layout),
    Mapping { _pages: MmapMut },
}

// SAFETY: it owns its memory, and hands out only a raw pointer.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub fn new(bytes: usize) -> Option<Self> {
        if bytes >= HUGE_PAGE / 2 {
            return Self::map(bytes);
        }
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let address = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        Some(Self { address, source: Source::Heap(layout) })
    }

    fn map(bytes: usize) -> Option<Self> {
        static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
        let stagger = MAPPINGS.fetch_add(1, Ordering::Relaxed) % STAGGER_STEPS * STAGGER;
        let mut pages = MmapMut::map_anon(bytes.checked_add(HUGE_PAGE + stagger)?).ok()?;
        let first_huge_page = pages.as_ptr().align_offset(HUGE_PAGE);
        // Only a hint. The last part is left out unless it fills most of a huge page.
        #[cfg(target_os = "linux")]
        let _ = {
            let wanted = (bytes + HUGE_PAGE / 4) / HUGE_PAGE * HUGE_PAGE;
            let length = wanted.min(pages.len() - first_huge_page);
            pages.advise_range(memmap2::Advice::HugePage, first_huge_page, length)
        };
        let address = NonNull::from(&mut pages[first_huge_page + stagger..]).cast();
        Some(Self { address, source: Source::Mapping { _pages: pages } })
    }

    pub fn address(&self) -> *mut u8 {
        self.address.as_ptr()
    }
}

impl Memory for HostMemory {
    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.address)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Source::Heap(layout) = self.source {
            // SAFETY: `new` allocated it with this layout.
            unsafe { dealloc(self.address.as_ptr(), layout) }
        }
    }
}

/// Where any of this back end's memory is, whether its own or lent.
pub(crate) fn address_of(memory: &dyn Memory) -> *mut u8 {
    memory.host_address().expect("a CPU's memory is host memory").as_ptr()
}
