//! Loads the kernels of `control.ptx`.

use std::sync::Arc;

use millstream_runtime::Result;

use crate::driver::Context;
use crate::functions::{Function, Module};

pub struct Control {
    pub test_flag: Arc<Function>,
    pub pick_branch: Arc<Function>,
    pub count_down: Function,
    pub pause: Function,
}

impl Control {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let module = Module::load(context, concat!(include_str!("control.ptx"), "\0").as_bytes())?;
        let function = |name| module.function(name, 1, 0);
        Ok(Self {
            test_flag: Arc::new(function("test_flag")?),
            pick_branch: Arc::new(function("pick_branch")?),
            count_down: function("count_down")?,
            pause: function("pause")?,
        })
    }
}
