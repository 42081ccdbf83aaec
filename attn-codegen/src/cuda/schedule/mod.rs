//! The schedules that a key's kernels may have, and the tables that choose among them.

mod class;
mod knobs;
mod shipped;
mod space;
mod table;

pub use class::Class;
pub use shipped::{shipped, shipped_schedules};
pub use space::{Schedule, Settings, Space};
pub use table::{Entry, Slot, TableError, TuningTable};
