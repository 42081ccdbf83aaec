//! What the generator and the runtime agree on: keys, variants and the expression IR. No I/O.
//!
//! This crate is private to attnsmith. Only the items that `attnsmith` re-exports are stable.

mod arg;
pub mod cuda;
pub mod dropout;
mod dtype;
pub mod ir;
mod key;
mod layout;
pub mod limits;
mod mask_mode;
mod names;
pub mod npu;
mod program;
mod quant;
mod setting;
pub mod status;
pub mod steps;
mod storage;
pub mod sycl;
pub mod tensor_cores;
mod variant;

pub use arg::Arg;
pub use dtype::DType;
pub use key::Key;
pub use layout::{Align, Implementation, Layout};
pub use mask_mode::{FullMask, MaskMode};
pub use names::{UnknownName, did_you_mean, parse_name};
pub use program::{Builtin, Program, Slot};
pub use quant::{PvAccum, QkQuant, Quant};
pub use setting::Setting;
pub use storage::Storage;
pub use variant::{Custom, Features, Param, ParamKind, Variant};
