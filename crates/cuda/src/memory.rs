//! Memory on the card, and host memory that it reaches.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use millstream_runtime::Result;
use millstream_runtime::backend::Memory;

use crate::driver::{Check, Context, Handle, output};

pub type Address = sys::CUdeviceptr;

pub struct Allocation {
    context: Arc<Context>,
    pub address: Address,
    is_managed: bool,
}

impl Allocation {
    /// `None` if the card is full.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Option<Self>> {
        let _current = context.enter_to_block()?;
        let mut address = 0;
        // SAFETY: a context is current.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
            status => status.check("allocate memory")?,
        }
        Ok(Some(Self { context: context.clone(), address, is_managed: false }))
    }

    /// Memory that the driver moves to whichever of the host and the card touches it.
    pub fn managed(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let _current = context.enter_to_block()?;
        let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: a context is current.
        let address = output(&format!("allocate {bytes} bytes of unified memory"), |out| unsafe {
            sys::cuMemAllocManaged(out, bytes, flags)
        })?;
        Ok(Self { context: context.clone(), address, is_managed: true })
    }
}

impl Memory for Allocation {
    fn host_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.address as *mut u8).filter(|_| self.is_managed)
    }

    fn device_address(&self) -> Option<u64> {
        Some(self.address)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is not used again, and the driver waits for work that uses it.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

pub fn address_of(memory: &dyn Memory) -> Address {
    memory.device_address().expect("memory belongs to this back end")
}

/// Page-locked host memory.
pub struct Pinned {
    context: Arc<Context>,
    pub start: Handle<c_void>,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let _current = context.enter_to_block()?;
        let action = format!("pin {bytes} bytes of host memory");
        // SAFETY: a context is current.
        let start = output(&action, |out| unsafe { sys::cuMemHostAlloc(out, bytes, 0) })?;
        Ok(Self { context: context.clone(), start: Handle(start), bytes })
    }

    /// No copy may be under way.
    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: it is this large, and the system has filled its pages.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.bytes) }
    }

    /// Whether these bytes are in such memory. A context is current.
    pub fn holds(bytes: &[u8]) -> bool {
        let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        let mut kind = 0u32;
        let (mut place, address) = ((&raw mut kind).cast(), bytes.as_ptr() as u64);
        // SAFETY: the driver only looks the address up. For one that it does not know, it gives zero.
        let status = unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut place, address) };
        status == CUresult::CUDA_SUCCESS && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
    }
}

impl Memory for Pinned {
    fn host_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.start.0.cast())
    }

    /// In a 64-bit process, the host and the cards share one space of addresses.
    fn device_address(&self) -> Option<u64> {
        Some(self.start.0.addr() as u64)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is not used again, and the driver waits for copies out of it.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.0) });
    }
}
