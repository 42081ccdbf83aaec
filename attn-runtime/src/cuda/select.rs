//! Chooses the family of kernels for a problem, in any pass.

use attn_spec::cuda::{Family, SHARED_SM90};
use attn_spec::{DType, Implementation};

use super::Cuda;
use crate::Result;
use crate::error::fail;
use crate::plan::Problem;

/// The family, and why it is slower than the card's best, if it is. `own_obstacle` is the caller's reason, if it has
/// one, to keep off the tensor cores.
pub fn family(cuda: &Cuda, problem: &Problem, own_obstacle: Option<&'static str>) -> Result<(Family, Option<String>)> {
    let best = if cuda.card.has_wgmma() && cuda.shared_bytes >= SHARED_SM90 { Family::Hopper } else { Family::Ampere };
    let (family, fallback) = match (problem.implementation, obstacle(problem).or(own_obstacle)) {
        (Implementation::Reference, _) => (Family::Simple, Some("the reference implementation was asked for")),
        (Implementation::Auto, Some(obstacle)) => (Family::Simple, Some(obstacle)),
        (forced, Some(obstacle)) => {
            fail!(Unsupported, "implementation `{forced}` can't serve this call: {obstacle}; use `auto` or `reference`")
        }
        (Implementation::Portable, None) => {
            (Family::Ampere, (best != Family::Ampere).then_some("the portable implementation was asked for"))
        }
        (_, None) => (best, None),
    };
    Ok((family, fallback.map(str::to_owned)))
}

/// What keeps a problem off the tensor cores.
pub fn obstacle(problem: &Problem) -> Option<&'static str> {
    let shape = &problem.shape;
    if shape.dtype == DType::F32 {
        Some("the tensor-core kernels take f16 and bf16")
    } else if !((shape.qk_dim | shape.v_dim) * shape.kv_dtype.size()).is_multiple_of(16) {
        Some("the tensor-core kernels need head dims that are multiples of 8, or of 16 for a cache in FP8")
    } else if !problem.aligned {
        Some("the tensor-core kernels need every row of `q`, `k` and `v` to start on a 16-byte boundary")
    } else {
        None
    }
}
