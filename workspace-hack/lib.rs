//! No code: the crate is its manifest.
