//! Each key's attention mass from the last queries.

use attnsmith::{DType, Device, Layout};

use super::backward::memory_is_linear;
use super::variants::everything;
use super::{Check, bf16_128, f16_64};
use crate::case::{Case, Memory};
use crate::features::{Latent, Scales};
use crate::memory::Strides;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let base = bf16_128().causal().heads(4, 2);
    let latent = Case::new(DType::Bf16, 128).latent(128, Latent::Joined).causal().heads(6, 2).paged(16);
    vec![
        Check::tiny("mass", "prefill", last(4, base.heads(2, 1).dense(1, 20, 140))),
        Check::of("mass::contiguous", base.clone(), shapes).quick(),
        Check::of("mass::paged", base.paged(16), shapes),
        Check::of("mass::f32", Case::new(DType::F32, 64).causal(), shapes),
        Check::of("mass::e4m3", base.paged(16).fp8(DType::E4M3, Scales::PerHead), shapes),
        Check::of("mass::latent", latent, shapes),
        Check::of("mass::all_at_once", everything(DType::Bf16).paged(16), shapes),
        Check::new("mass::memory_is_linear", |rig| memory_is_linear(rig, &last(1 << 20, f16_64()))),
    ]
}

fn last(queries: usize, case: Case) -> Case {
    Case { key_mass: Some(queries), ..case }
}

fn shapes(base: &Case) -> Vec<Case> {
    let mut cases = vec![
        last(32, base.dense(1, 140, 300)),
        last(1, base.layout(Layout::Bsnd).dense(3, 1, 700).kv_lens(&[700, 0, 65])),
        last(70, Case { lse: false, ..base.dense(2, 5, 131).kv_lens(&[131, 3]).memory(Memory::all(Strides::Gapped)) }),
        last(8, base.dense(2, 0, 40)),
    ];
    cases.extend(base.pages.map(|_| last(8, base.ragged(&[(70, 200), (0, 30), (3, 129), (1, 0)]))));
    cases
}
