//! The reference codec, one tile at a time.

use std::ptr::NonNull;

use gdeflate_sys as sys;
use parking_lot::Mutex;

use crate::container::{Fault, MAX_PACKED_TILE_BYTES, TILE_BYTES};

/// Level zero only stores.
pub const MAX_LEVEL: u8 = 12;

/// The reference decoder does not stop at the end of its input, so zeros follow each tile. It can
/// take 20 bits of them for each byte of output, and the headers of the few blocks that its first
/// lane still holds. A header of zeros is a stored block, where it does check for the end.
const PADDING_BYTES: usize = 4 * TILE_BYTES;

pub struct Encoder(NonNull<sys::libdeflate_gdeflate_compressor>);

impl Encoder {
    pub fn new(level: u8) -> Self {
        // The first call fills a global table, with no lock of its own.
        static GLOBALS: Mutex<()> = Mutex::new(());
        let _alone = GLOBALS.lock();
        // SAFETY: it takes any level, and no other thread is in it.
        let state = unsafe { sys::libdeflate_alloc_gdeflate_compressor(level.into()) };
        Self(NonNull::new(state).expect("the level is valid, and there is memory for a compressor"))
    }

    pub fn encode(&mut self, tile: &[u8]) -> Vec<u8> {
        assert!((1..=TILE_BYTES).contains(&tile.len()));
        let mut packed = vec![0u8; MAX_PACKED_TILE_BYTES];
        let (data, nbytes) = (packed.as_mut_ptr().cast(), packed.len());
        let mut page = sys::libdeflate_gdeflate_out_page { data, nbytes };
        let (state, from) = (self.0.as_ptr(), tile.as_ptr().cast());
        // SAFETY: the pointers are good for the sizes that go with them.
        let bytes =
            unsafe { sys::libdeflate_gdeflate_compress(state, from, tile.len(), &mut page, 1) };
        if bytes == 0 {
            // It keeps to a bound of its own, which a tile of noise can pass unless it is stored.
            return Self::new(0).encode(tile);
        }
        packed.truncate(bytes);
        packed
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { sys::libdeflate_free_gdeflate_compressor(self.0.as_ptr()) };
    }
}

pub struct Decoder {
    state: NonNull<sys::libdeflate_gdeflate_decompressor>,
    /// A tile ends where the padding starts.
    padded: Vec<u8>,
}

impl Decoder {
    pub fn new() -> Self {
        // SAFETY: it has no preconditions.
        let state = NonNull::new(unsafe { sys::libdeflate_alloc_gdeflate_decompressor() });
        let padded = vec![0; MAX_PACKED_TILE_BYTES + PADDING_BYTES];
        Self { state: state.expect("there is memory for a decompressor"), padded }
    }

    /// The tile must fill `to` exactly.
    pub fn decode(&mut self, tile: &[u8], to: &mut [u8]) -> Result<(), Fault> {
        assert!(to.len() <= TILE_BYTES);
        let padded = &mut self.padded[MAX_PACKED_TILE_BYTES - tile.len()..];
        padded[..tile.len()].copy_from_slice(tile);
        let (data, nbytes) = (padded.as_ptr().cast(), tile.len());
        let mut page = sys::libdeflate_gdeflate_in_page { data, nbytes };
        let (state, output, mut written) = (self.state.as_ptr(), to.as_mut_ptr().cast(), 0);
        // SAFETY: it checks its writes against the size, and its reads end within the padding.
        let result = unsafe {
            sys::libdeflate_gdeflate_decompress(state, &mut page, 1, output, to.len(), &mut written)
        };
        if result == sys::libdeflate_result_LIBDEFLATE_SUCCESS && written == to.len() {
            return Ok(());
        }
        Err(Fault::CorruptTile)
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { sys::libdeflate_free_gdeflate_decompressor(self.state.as_ptr()) };
    }
}

/// Shares `jobs` among threads, each of which makes a codec of its own.
pub fn on_threads<Codec, Job: Send>(
    threads: usize,
    jobs: Vec<Job>,
    codec: impl Fn() -> Codec + Sync,
    work: impl Fn(&mut Codec, Job) + Sync,
) {
    let threads = threads.min(jobs.len());
    let jobs = Mutex::new(jobs.into_iter());
    let serve = || {
        let mut codec = codec();
        std::iter::from_fn(|| jobs.lock().next()).for_each(|job| work(&mut codec, job));
    };
    std::thread::scope(|scope| {
        // The others do the share of a thread that the system refuses.
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, serve)));
        serve();
    });
}
