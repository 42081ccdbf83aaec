//! Attention over caches in the NZ format.

use attnsmith::Npu;

use crate::case::{Case, Memory};
use crate::checks::paged::{page_sizes, serving_shapes};
use crate::checks::{Check, bf16_128, mla};
use crate::features::Latent;
use crate::memory::Strides;
use crate::{Rig, Target};

pub fn checks() -> Vec<Check<Npu>> {
    let (paged, latent) = (bf16_128().causal().heads(4, 2).paged(16), mla().paged(64).ragged(&[(1, 270), (3, 33)]));
    let subjects = [
        ("serving", serving_shapes(&paged)),
        ("page_sizes", page_sizes(&paged)),
        ("unequal_dims", vec![Case { qk_dim: 112, v_dim: 80, ..paged.ragged(&[(70, 150), (2, 33)]) }]),
        ("latent", vec![latent.clone(), latent.latent(512, Latent::Apart)]),
        ("sparse", vec![paged.sparse(70, 1).dense(2, 3, 200), paged.sparse(9, 7).dense(1, 2, 333)]),
    ];
    let check = |(name, cases): (&str, Vec<Case>)| {
        Check::new(format!("npu::nz_{name}"), move |rig: &Rig<Npu>| {
            let target = Target { device: rig.targets[0].device.with_nz_caches(), ..rig.targets[0].clone() };
            let memory = Memory { k: Strides::Nz, v: Strides::Nz, ..Memory::default() };
            rig.with_targets([target]).verify(cases.iter().map(|case| case.memory(memory)))
        })
    };
    subjects.map(check).into()
}
