//! Dropout, in both passes.

use anyhow::{Result, ensure};
use attnsmith::{DType, Device};

use super::backward::variant_shapes;
use super::variants::everything;
use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Values};
use crate::data::Data;
use crate::features::{Backward, Dropout};
use crate::judge::Judge;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (causal, single) = (bf16_128().causal().dropout(0.1), Case::new(DType::F32, 32).dropout(0.3));
    let backward = Some(Backward { grad_lse: true, mask_gradient: true, deterministic: true });
    vec![
        Check::tiny("dropout", "forward", causal.dropout(0.5).dense(1, 65, 65).values(Values::IdentityV)),
        Check::tiny("dropout", "backward", causal.dropout(0.5).dense(1, 65, 65).values(Values::IdentityV).backward()),
        Check::of("dropout::forward_bf16_causal", causal.clone(), shapes).quick(),
        Check::of("dropout::forward_f32", single.clone(), shapes),
        Check::of("dropout::forward_all_at_once", everything(DType::F16).dropout(0.2), variant_shapes),
        Check::of("dropout::backward_bf16_causal", causal.backward(), shapes).quick(),
        Check::of("dropout::backward_f32", single.backward(), shapes),
        Check::of(
            "dropout::backward_all_at_once",
            Case { backward, ..everything(DType::F16).dropout(0.2) },
            variant_shapes,
        ),
        Check::new("dropout::masks_are_even_and_independent", masks_are_even_and_independent),
    ]
}

fn shapes(base: &Case) -> Vec<Case> {
    let rates = [0.9, 1.0].map(|probability| base.dropout(probability).dense(1, 40, 140));
    variant_shapes(base).into_iter().chain(rates).chain([base.heads(8, 2).dense(2, 1, 600)]).collect()
}

/// With Q = 0 and V the identity, an output is not 0 exactly where a weight was kept.
fn masks_are_even_and_independent<D: Device>(rig: &Rig<D>) -> Result<()> {
    const DRAWS: usize = 128 * 64;
    // Five deviations of a count of `DRAWS` even chances.
    let is_near_half = |count: usize| count.abs_diff(DRAWS / 2) < 226;
    for target in &rig.targets {
        let mut masks: Vec<Vec<bool>> = Vec::new();
        for state in [[1.0, 0.0], [2.0, 0.0], [1.0, 1.0], [2f32.powi(32), 0.0], [0.0, 2f32.powi(32)], [0.0, 0.0]] {
            let dropout = Some(Dropout { probability: 0.5, state });
            let case = Case { dropout, ..f16_64().dense(2, 128, 64).values(Values::IdentityV) };
            let mut data = Data::new(&case);
            data.q.values.fill(0.0);
            let written =
                rig.run(target, &case, &data, |written| Judge::new(&case, &data).check(&written).map(|()| written))?;
            masks.extend(written["out"].values.chunks(DRAWS).map(|head| head.iter().map(|&out| out != 0.0).collect()));
        }
        for (at, mask) in masks.iter().enumerate() {
            let kept = mask.iter().filter(|&&kept| kept).count();
            ensure!(is_near_half(kept), "mask {at} keeps {kept} of {DRAWS} weights");
            for (other, earlier) in masks[..at].iter().enumerate() {
                let same = mask.iter().zip(earlier).filter(|(a, b)| a == b).count();
                ensure!(is_near_half(same), "masks {other} and {at} agree in {same} of {DRAWS} places");
            }
        }
    }
    Ok(())
}
