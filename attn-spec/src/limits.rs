//! Limits that the generator and the runtime both rely on.

/// The largest head dim.
pub const MAX_HEAD_DIM: usize = 1024;

/// The largest length, count or alignment offset. Any sum or difference of two positions then fits an `i32`.
pub const MAX_LEN: usize = 1 << 29;

/// The most axes that a tensor has.
pub const MAX_RANK: usize = 4;

/// The most scalars and tensors that a custom variant declares.
pub const MAX_CUSTOM_PARAMS: usize = 10;

/// Custom parameters and built-in ones together.
pub const MAX_PARAMS: usize = MAX_CUSTOM_PARAMS + 7;

/// The most distinct operations in a custom score or mask.
pub const MAX_NODES: usize = 256;
