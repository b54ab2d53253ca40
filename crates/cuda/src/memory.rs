//! Memory on the card.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use millstream_runtime::Result;
use millstream_runtime::backend::Memory;

use crate::driver::{Check, Context};

pub type Address = sys::CUdeviceptr;

pub struct Allocation {
    context: Arc<Context>,
    pub address: Address,
}

impl Allocation {
    /// `None` if the card is full.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Option<Self>> {
        let _current = context.enter()?;
        let mut address = 0;
        // SAFETY: a context is current.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
            status => status.check("allocate memory")?,
        }
        Ok(Some(Self { context: context.clone(), address }))
    }
}

impl Memory for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is not used again, and the driver waits for work that uses it.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

pub fn address_of(memory: &dyn Memory) -> Address {
    memory.downcast::<Allocation>().address
}
