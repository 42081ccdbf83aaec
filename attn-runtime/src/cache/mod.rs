//! For each step of a model, a cache's `extend` makes room for the new tokens. Each layer then runs a
//! [step](crate::steps::Append) to its `destination`, and attention on its `inputs`.

mod allocator;
mod contiguous;
mod layers;
mod lists;
mod paged;
mod progress;

pub use allocator::{Extension, PageAllocator, SequenceId};
pub use contiguous::ContiguousCache;
pub use layers::CacheShape;
pub use paged::{Capacity, PagedCache};
