//! 8-bit attention: Q·K in INT8, and P·V in f16 or E4M3.

mod encoded;
pub mod groups;
mod lanes;
mod quantiser;
pub mod rounding;

pub use self::encoded::{Encoded, Store};
pub use self::quantiser::Quantiser;
