//! What the disk cache holds of a program's tuning, so that a later process goes on from there.

use std::hash::{Hash, Hasher};

use millstream_compiler::Options;
use millstream_graph::{Graph, Program};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use crate::cache::{DiskCache, Key};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// Each nest that has been timed, by its id, with the position of its fastest trial.
    pub winners: Vec<(u64, usize)>,
    /// Whether the plan with those was faster as a whole, once that is known.
    pub is_confirmed: Option<bool>,
}

impl Record {
    /// It leaves out constants, which may be large. A winner applies only to its own nest anyway.
    pub fn key(program: &Program, options: &Options) -> Key {
        let mut ops = FxHasher::default();
        hash_ops(&program.graph, &mut ops);
        Key::of((
            &program.name,
            &program.donated,
            ops.finish(),
            options.generic,
            options.always_shard,
        ))
    }

    pub fn read(disk: Option<&DiskCache>, key: Key) -> Self {
        disk.and_then(|disk| serde_json::from_slice(&disk.get(key)?).ok()).unwrap_or_default()
    }

    pub fn write(&self, disk: Option<&DiskCache>, key: Key) {
        if let (Some(disk), Ok(bytes)) = (disk, serde_json::to_vec(self)) {
            disk.put(key, &bytes);
        }
    }

    pub fn winner(&self, id: u64) -> Option<usize> {
        self.winners.iter().find(|it| it.0 == id).map(|it| it.1)
    }
}

fn hash_ops(graph: &Graph, hasher: &mut FxHasher) {
    for node in graph.nodes() {
        (node.op.name(), &node.inputs, &node.types).hash(hasher);
        node.op.regions().iter().for_each(|region| hash_ops(region, hasher));
    }
}
