//! Attention in f64, written apart from the kernels, to test them against.
