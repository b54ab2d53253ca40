//! Tells when the process has been forked, which leaves the child without the runtime's threads.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which something was made. The default is the current one.
#[derive(Clone, Copy)]
pub(crate) struct Process(u64);

impl Default for Process {
    fn default() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only changes an atomic, which is allowed just after a fork.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }
}

impl Process {
    pub fn check(self) -> Result<()> {
        const WHY: &str = "this work or its stream belongs to the process that forked this one: \
            wait for results before forking, or start processes with \"spawn\"";
        if self.0 == FORKS.load(Ordering::Relaxed) {
            Ok(())
        } else {
            Err(Error::Invalid(WHY.into()))
        }
    }
}
