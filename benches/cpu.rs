//! CPU benchmarks.

fn main() {}
