//! The four ways to run many trips of a program's loop in one kernel, in the order in which they are tried.
//!
//! | Way | The body | State is in |
//! |---|---|---|
//! | `resident` | Pointwise, and independent along an axis | Each lane's registers |
//! | `recurrence` | The same, but for products with fixed matrices | Registers, with mail between groups |
//! | `sharded` | Any nests that are independent along an axis | A core's cache or a group's shared memory |
//! | `link` | Small launches, and branches | Memory, as before |
//!
//! The first three rest on one proof, in `ownership.rs`, that no lane touches what another writes.

mod link;
mod ownership;
mod recurrence;
mod resident;
mod sharded;
mod slots;

pub use self::link::{Linker, Trips};
pub use self::recurrence::Recurrence;
pub use self::resident::{End, ResidentLoop};
pub use self::sharded::ShardedLoop;
