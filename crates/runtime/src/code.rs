//! A plan on its device: its loaded commands, its constants and its libraries' tables.

use std::sync::Arc;

use millstream_compiler::Plan;

use crate::backend::LoadedPlan;
use crate::pool::Block;
use crate::tables::{Tables, table_bytes};
use crate::{Device, Error, Result};

pub(crate) struct Code {
    pub constants: Vec<Arc<Block>>,
    pub arena_bytes: usize,
    pub loaded: Arc<dyn LoadedPlan>,
    pub tables: Option<Arc<Tables>>,
}

impl Code {
    /// `constant` gives the memory that holds one of the plan's constants.
    pub fn load(
        device: &Device,
        plan: &Plan,
        constant: impl Fn(&Arc<[u8]>) -> Result<Arc<Block>>,
    ) -> Result<Self> {
        let bytes = Self::table_bytes(device, plan);
        let reservation = device.reserve(bytes, None)?;
        let loaded = Error::catch(|| device.backend().load(plan))?.into();
        Ok(Self {
            tables: reservation.map(|it| Tables::new(device, &loaded, bytes, it)),
            constants: plan.constants.iter().map(constant).collect::<Result<_>>()?,
            arena_bytes: plan.arena_bytes,
            loaded,
        })
    }

    pub fn table_bytes(device: &Device, plan: &Plan) -> usize {
        device.target().libraries.as_deref().map_or(0, |it| table_bytes(&plan.commands, it))
    }
}
