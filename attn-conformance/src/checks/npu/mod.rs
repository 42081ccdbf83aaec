//! The suite on an Ascend NPU or on its model, with the checks that only those can run.

mod caches;
mod expressions;
mod graphs;
mod planted;
mod refusals;
mod steps;
mod training;

use anyhow::{Result, bail};
use attn_npu::Cann;
use attnsmith::{DType, Implementation, Npu};

use super::{Check, checks};
use crate::case::Case;
use crate::{LeftOut, Target};

/// The most multiplications in a case that the model is given, unless a check has no smaller one.
const MODEL_WORK: usize = 1 << 27;

/// Words in the names of the checks that need a step which the NPU refuses.
const LACKING_STEPS: &str = "f32 fp8 rope rotate restore project locate page_table multi_step select compress compact";

/// The one target, and every check.
type Suite = (Vec<Target<Npu>>, Vec<Check<Npu>>);

/// For the first NPU, or for the model.
pub fn npu_suite(on_model: bool) -> Result<Suite> {
    let (device, cann) = if on_model {
        let model = attn_npu_model::install()?;
        (Npu::through(&model, 0)?, Cann(model))
    } else {
        (Npu::new(0)?, Cann::configured().expect("the device has opened"))
    };
    let max_work = if on_model { MODEL_WORK } else { usize::MAX };
    let target = Target { max_work, ..Target::new("auto", device, Implementation::Auto).serving(is_served) };
    // On a chip these bugs would hang it, or do nothing.
    let planted = if on_model { planted::checks() } else { Vec::new() };
    let own = [
        refusals::checks(),
        caches::checks(),
        steps::checks(),
        expressions::checks(),
        training::checks(),
        graphs::checks(&cann),
        planted,
    ];
    Ok((
        vec![target],
        own.into_iter().flatten().map(Check::quick).chain(checks().into_iter().map(without_lacking_steps)).collect(),
    ))
}

/// `refusals` checks that each of the others is refused by name.
fn is_served(case: &Case) -> bool {
    let lacks = [
        case.dtype == DType::F32,
        case.fp8.is_some(),
        case.int8.is_some(),
        case.probs,
        case.key_mass.is_some(),
        case.backward.is_some_and(|backward| backward.mask_gradient),
    ];
    !lacks.contains(&true)
}

fn without_lacking_steps(check: Check<Npu>) -> Check<Npu> {
    let is_of_steps = check.name.starts_with("steps::") || check.name.starts_with("cache::");
    let is_lacking = is_of_steps && LACKING_STEPS.split(' ').any(|word| check.name.contains(word));
    if is_lacking { Check { body: Box::new(|_| bail!(LeftOut)), ..check } } else { check }
}
