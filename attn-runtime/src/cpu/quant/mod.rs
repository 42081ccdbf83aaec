//! 8-bit attention: Q·K in INT8, and P·V in f16 or E4M3.

pub mod groups;
pub mod rounding;
