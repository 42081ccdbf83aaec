//! The schedules that a key's kernels may have, and the tables that choose among them.

mod class;
mod knobs;
mod space;
mod table;

pub use class::Class;
pub use space::{Schedule, Settings, Space};
pub use table::{Entry, Slot, TableError, TuningTable};

/// The tables that come with attnsmith.
const SHIPPED: [&str; 1] = [include_str!("h100.toml")];

/// The table that comes with attnsmith for a GPU, if one does.
pub fn shipped(gpu: &str) -> Option<TuningTable> {
    SHIPPED.into_iter().filter_map(|text| TuningTable::parse(text).ok()).find(|table| table.gpu == gpu)
}
