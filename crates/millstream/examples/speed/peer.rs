//! Calls OpenBLAS or cuBLAS. All their arguments are integers or pointers, so one signature serves.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use libloading::Library;
use millstream::Element;

use crate::Outcome;

const MOST_ARGUMENTS: usize = 15;
#[rustfmt::skip]
type Routine = unsafe extern "C" fn(
    usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize,
) -> i32;

pub struct Peer {
    library: Library,
    /// With cuBLAS's handle.
    card: Option<(Arc<CudaContext>, usize)>,
    on_host: Vec<Vec<u8>>,
    on_card: Vec<u64>,
}

pub struct Call(Routine, [usize; MOST_ARGUMENTS]);

impl Call {
    fn new(routine: Routine, arguments: &[usize]) -> Self {
        Self(routine, std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0)))
    }

    pub fn run(&self) -> i32 {
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o] = self.1;
        // SAFETY: the cases give each routine its arguments, and C ignores the spare ones.
        unsafe { self.0(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o) }
    }
}

impl Peer {
    pub fn open(path: &str) -> Outcome<Self> {
        // SAFETY: the user names a BLAS.
        let library = unsafe { Library::new(path) }?;
        let mut peer = Self { library, card: None, on_host: Vec::new(), on_card: Vec::new() };
        if let Ok(create) = peer.find("cublasCreate_v2") {
            const POINTER_MODE_DEVICE: usize = 1;
            let (context, mut handle) = (CudaContext::new(0)?, 0usize);
            Call::new(create, &[(&raw mut handle).expose_provenance()]).run();
            Call::new(peer.find("cublasSetPointerMode_v2")?, &[handle, POINTER_MODE_DEVICE]).run();
            peer.card = Some((context, handle));
        }
        Ok(peer)
    }

    fn find(&self, name: &str) -> Outcome<Routine> {
        // SAFETY: as in `Call::run`.
        Ok(*unsafe { self.library.get::<Routine>(name) }?)
    }

    /// The address of a copy, which lasts until `free`.
    pub fn upload<T: Element>(&mut self, elements: &[T]) -> Outcome<usize> {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        if self.card.is_none() {
            let mut memory = vec![0; bytes.len() + 64];
            let start = memory.as_ptr().align_offset(64);
            memory[start..][..bytes.len()].copy_from_slice(bytes);
            let address = memory[start..].as_mut_ptr().expose_provenance();
            self.on_host.push(memory);
            return Ok(address);
        }
        // SAFETY: the context is current, and the allocation has room.
        let address = unsafe {
            result::malloc_sync(bytes.len())
                .and_then(|to| result::memcpy_htod_sync(to, bytes).map(|()| to))
        }?;
        self.on_card.push(address);
        Ok(address as usize)
    }

    pub fn free(&mut self) -> Outcome {
        self.on_host.clear();
        // SAFETY: the calls that used the memory have been waited for.
        Ok(self.on_card.drain(..).try_for_each(|address| unsafe { result::free_sync(address) })?)
    }

    /// `text` is a Fortran routine's name and arguments, with a `+` before those that only cuBLAS
    /// takes. `a`, `b`, `c`, `one` and `half` stand for these addresses.
    pub fn prepare(&mut self, text: &str, addresses: [usize; 5]) -> Outcome<Call> {
        let (name, words) = text.split_once(' ').ok_or("a call has arguments")?;
        let mut arguments: Vec<usize> = self.card.iter().map(|card| card.1).collect();
        let is_on_card = self.card.is_some();
        for word in words
            .split(' ')
            .filter(|word| is_on_card || !word.starts_with('+'))
            .map(|word| word.trim_start_matches('+'))
        {
            arguments.push(
                match (
                    ["a", "b", "c", "one", "half"].iter().position(|&own| own == word),
                    word.parse::<i32>(),
                ) {
                    (Some(operand), _) => addresses[operand],
                    (_, Ok(number)) if is_on_card => number as usize,
                    (_, Ok(number)) => self.upload(&[number])?,
                    // In each of cuBLAS's enumerations, these letters are one, and `N` and `L` are zero.
                    _ if is_on_card => usize::from("TUR".contains(word)),
                    _ => self.upload(word.as_bytes())?,
                },
            );
        }
        let names = [
            format!("{name}_"),
            format!("scipy_{name}_"),
            format!("cublas{}{}_v2", name[..1].to_uppercase(), &name[1..]),
        ];
        let call = Call::new(
            names
                .iter()
                .find_map(|name| self.find(name).ok())
                .ok_or(format!("the library lacks {name}"))?,
            &arguments,
        );
        if is_on_card && call.run() != 0 {
            return Err(format!("cuBLAS refused {text}").into());
        }
        Ok(call)
    }

    pub fn synchronize(&self) -> Outcome {
        Ok(self.card.iter().try_for_each(|card| card.0.synchronize())?)
    }
}
