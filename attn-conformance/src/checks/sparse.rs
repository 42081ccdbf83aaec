//! Each query over its own list of keys.

use attnsmith::{DType, Device, Layout};

use super::variants::everything;
use super::{Check, bf16_128, f16_64, mla};
use crate::case::{Case, Memory, Values};
use crate::features::{Latent, Scales, Sparse};
use crate::memory::Strides;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (paged, contiguous) = (bf16_128().causal().heads(8, 2).paged(16), f16_64().heads(6, 2));
    let latent = mla().paged(64);
    vec![
        Check::tiny("sparse", "gqa", paged.sparse(70, 1).dense(1, 4, 200)),
        Check::tiny("sparse", "blocks", per_head(contiguous.sparse(3, 16).dense(1, 4, 100))),
        Check::tiny("sparse", "latent", latent.sparse(70, 1).ragged(&[(2, 200)])),
        Check::of("sparse::tokens_paged", paged.clone(), tokens).quick(),
        Check::of("sparse::tokens_contiguous", contiguous.clone(), tokens),
        Check::of("sparse::blocks_paged", paged.clone(), blocks).quick(),
        Check::of("sparse::blocks_contiguous", contiguous, blocks),
        Check::of("sparse::list_lengths", paged.clone(), list_lengths),
        Check::of("sparse::e4m3", paged.fp8(DType::E4M3, Scales::PerHead), blocks),
        Check::of("sparse::f32", Case::new(DType::F32, 40).causal().heads(4, 2).paged(3), blocks),
        Check::of("sparse::all_at_once", everything(DType::Bf16).paged(16), tokens),
        Check::of("sparse::latent_paged", latent.clone(), over_latent).quick(),
        Check::of("sparse::latent_contiguous", Case { causal: false, ..mla() }, over_latent),
        Check::of("sparse::latent_e4m3", latent.fp8(DType::E4M3, Scales::One), over_latent),
    ]
}

fn per_head(case: Case) -> Case {
    Case { sparse: case.sparse.map(|sparse| Sparse { per_head: true, ..sparse }), ..case }
}

fn tokens(base: &Case) -> Vec<Case> {
    vec![
        base.sparse(64, 1).layout(Layout::Bsnd).dense(4, 1, 1000).kv_lens(&[1000, 0, 30, 257]),
        per_head(base.sparse(100, 1).dense(2, 5, 300)),
        base.sparse(40, 1).dense(1, 140, 140).memory(Memory::all(Strides::Gapped)),
        Case {
            spare_tokens: 2,
            ..per_head(base.sparse(130, 1).ragged(&[(1, 513), (30, 200), (0, 40), (2, 0), (4, 77)]))
        },
    ]
}

/// Blocks that are smaller than, larger than and out of step with pages, and a last one that is partly filled.
fn blocks(base: &Case) -> Vec<Case> {
    let base = base.ragged(&[(1, 700), (9, 333), (2, 5)]);
    let counted = |(top_k, block)| base.sparse(top_k, block).values(Values::Counting);
    let cases = [(20, 4), (9, 7), (5, 64), (2, 300)].map(counted);
    cases
        .into_iter()
        .chain([per_head(base.sparse(6, 32)), per_head(base.sparse(4, 64).layout(Layout::Bnsd).dense(1, 70, 400))])
        .collect()
}

fn list_lengths(base: &Case) -> Vec<Case> {
    let lists =
        [0, 1, 15, 63, 64, 65, 129].map(|top_k| base.sparse(top_k, 1).dense(1, 7, 200).values(Values::Counting));
    lists.into_iter().chain([base.sparse(2048, 1).dense(1, 1, 5000), base.sparse(2048, 1).dense(2, 2, 100)]).collect()
}

fn over_latent(base: &Case) -> Vec<Case> {
    vec![
        base.sparse(300, 1).layout(Layout::Bsnd).dense(3, 1, 600).kv_lens(&[600, 0, 65]),
        base.heads(128, 1).sparse(130, 1).ragged(&[(2, 300)]),
        base.latent(512, Latent::Apart).sparse(3, 32).ragged(&[(8, 200), (0, 9), (1, 40)]).values(Values::Counting),
    ]
}
