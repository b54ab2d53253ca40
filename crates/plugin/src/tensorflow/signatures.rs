//! What a function has been compiled for, and when a new signature is worth compiling.
//!
//! That is decided by counts and never by clocks, so a program takes the same path in each run.

use std::sync::Arc;

use millstream_graph::TensorType;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::api::Result;
use super::compiled::Compiled;
use super::value::{Argument, on_host};

/// The most signatures that are kept, and the most whose sightings are counted.
const MAX_SIGNATURES: usize = 1024;
/// An argument that shapes depend on is part of the signature, up to this size.
const MAX_BAKED_BYTES: usize = 4096;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Signature {
    pub types: SmallVec<[TensorType; 3]>,
    baked: SmallVec<[u8; 32]>,
}

/// How soon signatures are compiled, so that compiling takes a bounded share of the time when
/// shapes keep changing. Until then, TensorFlow's CPU kernels run them.
#[derive(Clone, Copy)]
pub struct Patience {
    /// This many are compiled as soon as they are seen.
    pub first: usize,
    /// A later one must have been seen this many times, and `growth` more for each compile so far.
    pub sightings: usize,
    pub growth: usize,
}

#[derive(Default)]
pub struct Signatures {
    /// The positions of the arguments whose values have been found to matter to shapes.
    baked: Vec<usize>,
    /// Nothing, for a signature that could not be compiled.
    compiled: FxHashMap<Signature, Option<Arc<Compiled>>>,
    compiles: usize,
    sightings: FxHashMap<Signature, usize>,
}

impl Signatures {
    /// Nothing, if no compiled code could take these arguments.
    pub fn of(&self, arguments: &[Argument]) -> Result<Option<Signature>> {
        let ty = |(position, argument): (usize, &Argument)| match argument {
            Argument::Variable { first, .. } if *first != position => None,
            _ => argument.tensor().ty(),
        };
        let types: Option<SmallVec<[_; 3]>> = arguments.iter().enumerate().map(ty).collect();
        let is_small = |types: &SmallVec<[TensorType; 3]>| {
            self.baked.iter().all(|&position| types[position].bytes() <= MAX_BAKED_BYTES)
        };
        let Some(types) = types.filter(is_small) else { return Ok(None) };
        let mut baked = SmallVec::new();
        for &position in &self.baked {
            let tensor = arguments[position].tensor();
            match tensor.host_bytes() {
                Some(bytes) => baked.extend_from_slice(bytes),
                None => baked.extend_from_slice(on_host(tensor)?.host_bytes().unwrap_or_default()),
            }
        }
        Ok(Some(Signature { types, baked }))
    }

    pub fn get(&self, signature: &Signature) -> Option<&Option<Arc<Compiled>>> {
        self.compiled.get(signature)
    }

    /// Counts a sighting, and says whether the signature is now worth compiling.
    pub fn is_due(&mut self, signature: &Signature, patience: Patience) -> bool {
        if self.compiles < patience.first {
            return true;
        }
        if self.sightings.len() == MAX_SIGNATURES {
            self.sightings.clear();
        }
        let sightings = self.sightings.entry(signature.clone()).or_default();
        *sightings += 1;
        *sightings >= patience.sightings + patience.growth * self.compiles
    }

    /// Makes the values of these arguments part of every signature from now on.
    pub fn bake(&mut self, positions: impl Iterator<Item = usize>) {
        let known = self.baked.len();
        self.baked.extend(positions);
        self.baked.sort_unstable();
        self.baked.dedup();
        if self.baked.len() > known {
            self.compiled.clear();
        }
    }

    pub fn insert(
        &mut self,
        arguments: &[Argument],
        compiled: Option<Arc<Compiled>>,
    ) -> Result<()> {
        if self.compiled.len() == MAX_SIGNATURES {
            self.compiled.clear();
        }
        self.compiles += 1;
        self.compiled.extend(self.of(arguments)?.map(|signature| (signature, compiled)));
        Ok(())
    }
}
