//! What a CUDA kernel is lent while it is called: the run's stream, and working memory.

use std::sync::atomic::{AtomicUsize, Ordering};

use millstream::{Device, Result, Scratch};
use parking_lot::Mutex;

const DRIVER_ALIGNMENT: usize = 256;

/// It lives until the card has finished the run.
pub struct Card {
    device: Device,
    stream: AtomicUsize,
    /// Each with whether a kernel has it. Later kernels follow on the same stream, and may reuse it.
    pieces: Mutex<Vec<(Scratch, bool)>>,
}

impl Card {
    pub fn new(device: Device) -> Self {
        Self { device, stream: AtomicUsize::new(0), pieces: Mutex::default() }
    }

    pub fn stream(&self) -> usize {
        self.stream.load(Ordering::Relaxed)
    }

    pub fn use_stream(&self, stream: usize) {
        self.stream.store(stream, Ordering::Relaxed);
    }

    pub fn allocate(&self, bytes: usize, alignment: usize) -> Result<u64> {
        let room = bytes.max(1).saturating_add(alignment.saturating_sub(DRIVER_ALIGNMENT));
        self.take_piece(room).map(|start| start.next_multiple_of(alignment.max(1) as u64))
    }

    fn take_piece(&self, bytes: usize) -> Result<u64> {
        let mut pieces = self.pieces.lock();
        let fitting = pieces.iter_mut().filter(|(piece, taken)| !taken && piece.bytes() >= bytes);
        if let Some((piece, taken)) = fitting.min_by_key(|(piece, _)| piece.bytes()) {
            *taken = true;
            return Ok(address(piece));
        }
        let piece = Scratch::new(&self.device, bytes)?;
        let start = address(&piece);
        pieces.push((piece, true));
        Ok(start)
    }

    pub fn free(&self, start: u64) {
        for (piece, taken) in self.pieces.lock().iter_mut() {
            *taken &= !(address(piece)..address(piece) + piece.bytes() as u64).contains(&start);
        }
    }
}

fn address(piece: &Scratch) -> u64 {
    piece.device_address().expect("a card's memory has an address")
}
