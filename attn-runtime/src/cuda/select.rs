//! Chooses the family of kernels for a problem, in any pass.

use attn_spec::Implementation;
use attn_spec::cuda::{Family, SHARED_SM90};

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
    let unaligned = "the tensor-core kernels need every row of `q`, `k` and `v` to start on a 16-byte boundary";
    let of_sizes = attn_spec::tensor_cores::obstacle(shape.dtype, shape.kv_dtype, shape.qk_dim, shape.v_dim);
    of_sizes.or((!problem.aligned).then_some(unaligned))
}
