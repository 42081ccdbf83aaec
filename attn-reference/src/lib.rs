//! Attention in f64, one row at a time, to test kernels against. It shares no code with them.
//!
//! ```
//! use attn_reference::{Attention, Precision, Rows};
//!
//! let (q, k, v) = ([0.0; 2], [1.0; 6], [1.0, 10.0, 2.0, 20.0, 6.0, 60.0]);
//! let attention = Attention::new(Rows::bnsd(&q, [1, 1, 1, 2]), Rows::bnsd(&k, [1, 1, 3, 2]), Rows::bnsd(&v, [1, 1, 3, 2]));
//! let expected = attention.expect(attention.queries(), Precision::F32);
//! assert!(expected.check_out(|_, channel| [3.0, 30.0][channel]).is_ok());
//! assert!(expected.check_lse(|_| 3f32.ln()).is_ok());
//! ```

mod agreement;
mod attention;
mod gradients;
mod int8;
mod mass;
mod precision;
mod region;
mod rows;
mod tolerance;

pub use agreement::check_agreement;
pub use attention::{Attention, Dropout, First, Query, Row, Sequence, Site};
pub use gradients::{ExpectedGradients, Upstream};
pub use int8::Int8;
pub use precision::Precision;
pub use region::region;
pub use rows::Rows;
pub use tolerance::{Errors, Expected, ExpectedTensor};
