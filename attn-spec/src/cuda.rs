//! What a generated CUDA kernel and its launcher agree on.

/// A kernel that was generated at build time.
#[derive(Debug)]
pub struct Embedded {}
