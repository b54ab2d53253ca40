//! Reads a serialized `HloModuleProto`, which is what TensorFlow lowers its graphs to.

mod convert;
mod dynamic;
mod functions;
mod ops;
mod proto;
mod types;

use millstream_graph::{Error, Program, Result};
use prost::Message;

/// Reads a module's entry computation, with all that it calls inlined and all tuples flattened.
pub fn read_hlo(file: &[u8]) -> Result<Program> {
    let mut rest = file;
    let module = proto::Module::decode(&mut rest).map_err(|error| {
        Error::Invalid(format!("not an HLO module, at byte {}: {error}", file.len() - rest.len()))
    })?;
    convert::program(&module)
}
