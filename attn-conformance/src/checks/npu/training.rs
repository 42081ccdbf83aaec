//! The backward pass with all that the NPU serves. The other checks of this kind also ask for a mask's gradient.

use anyhow::Result;
use attnsmith::{DType, Npu};

use crate::Rig;
use crate::case::Case;
use crate::checks::Check;
use crate::checks::backward::variant_shapes;
use crate::checks::variants::everything;
use crate::data::Data;
use crate::features::Backward;

pub fn checks() -> Vec<Check<Npu>> {
    let widest = Case::new(DType::Bf16, 576).causal().backward().dense(1, 37, 70);
    vec![
        Check::new("npu::backward_all_at_once", all_at_once),
        Check::cases("npu::backward_widest", move || vec![widest.clone()]),
    ]
}

fn all_at_once(rig: &Rig<Npu>) -> Result<()> {
    for deterministic in [false, true] {
        let backward = Some(Backward { grad_lse: true, deterministic, mask_gradient: false });
        let cases = variant_shapes(&Case { backward, ..everything(DType::F16).dropout(0.2) });
        rig.verify(cases.clone())?;
        if deterministic {
            rig.require_same_bits(&rig.targets[0], &cases[0], &Data::new(&cases[0]), 1)?;
        }
    }
    Ok(())
}
