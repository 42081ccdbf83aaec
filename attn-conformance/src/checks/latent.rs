//! One latent cache that is both K and V, as in MLA.

use attnsmith::{DType, Device, Layout};

use super::paged::serving_shapes;
use super::{Check, mla};
use crate::case::{Case, Memory, Values};
use crate::features::{Latent, Scales};
use crate::memory::Strides;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let paged = mla().paged(64);
    let small = |dtype, qk_dim, v_dim| Case::new(dtype, qk_dim).latent(v_dim, Latent::Joined).causal().heads(5, 1);
    let variant =
        Case { sinks: true, softcap: Some(3.0), tree: true, ..small(DType::F16, 320, 256).paged(16).window(100) };
    vec![
        Check::tiny("latent", "decode", paged.dense(1, 1, 150)),
        Check::tiny("latent", "apart", paged.latent(512, Latent::Apart).paged(16).ragged(&[(2, 70), (0, 3), (1, 5)])),
        Check::tiny("latent", "fp8", paged.fp8(DType::E4M3, Scales::One).dense(1, 1, 70)),
        Check::tiny("latent", "128_heads", paged.heads(128, 1).dense(1, 1, 140)),
        Check::of("latent::joined", paged.clone(), shapes).quick(),
        Check::of("latent::apart", paged.latent(512, Latent::Apart), shapes),
        Check::of("latent::heads", paged.clone(), heads),
        Check::of("latent::pages_and_strides", paged.clone(), pages_and_strides),
        Check::of("latent::contiguous_f16", Case { dtype: DType::F16, ..mla() }, shapes),
        Check::of("latent::moving_scores", Case { dtype: DType::F16, ..mla() }, moving_scores),
        Check::of("latent::e4m3", paged.fp8(DType::E4M3, Scales::One), shapes).quick(),
        Check::of(
            "latent::e5m2_apart",
            small(DType::Bf16, 320, 256).latent(256, Latent::Apart).paged(16).fp8(DType::E5M2, Scales::One),
            shapes,
        ),
        Check::of("latent::other_size_with_variants", variant, shapes),
        Check::of(
            "latent::no_rotary_two_key_heads",
            small(DType::Bf16, 128, 128).heads(6, 2).paged(16),
            serving_shapes,
        ),
        Check::of("latent::f32_odd_size", small(DType::F32, 43, 30).latent(30, Latent::Apart).paged(3), serving_shapes),
    ]
}

/// As `serving_shapes`, with fewer queries, since each has many channels.
fn shapes(base: &Case) -> Vec<Case> {
    vec![
        base.layout(Layout::Bsnd).dense(3, 1, 600).kv_lens(&[600, 0, 65]),
        base.dense(1, 3, 129).values(if base.sinks { Values::Random } else { Values::Counting }),
        Case { spare_tokens: 2, ..base.ragged(&[(1, 257), (11, 70), (0, 9), (2, 64), (1, 0)]) },
    ]
}

/// The Hopper kernel looks for the largest score only when a block's weights come out too heavy.
fn moving_scores(base: &Case) -> Vec<Case> {
    let base = base.heads(4, 1).ragged(&[(1, 330), (2, 97)]);
    [60.0, -12.0, -60.0, -600.0, -20_000.0].map(|rise| base.values(Values::Rising(rise))).into()
}

fn heads(base: &Case) -> Vec<Case> {
    let cases = [(1, 1), (8, 2), (20, 4), (64, 1), (65, 1), (128, 2)]
        .map(|(heads, q_len)| base.heads(heads, 1).dense(1, q_len, 135));
    let no_sequences = Case { spare_tokens: 2, ..base.ragged(&[]) };
    cases
        .into_iter()
        .chain([base.heads(128, 1).ragged(&[(1, 200), (0, 1), (1, 63)]), base.dense(1, 1, 4100), no_sequences])
        .collect()
}

fn pages_and_strides(base: &Case) -> Vec<Case> {
    let base = base.ragged(&[(1, 270), (2, 33)]);
    let gaps =
        [Latent::Joined, Latent::Apart].map(|latent| base.latent(512, latent).memory(Memory::all(Strides::Gapped)));
    let head_first =
        base.memory(Memory { q: Strides::Exchanged(0, 1), out: Strides::Exchanged(0, 1), ..Memory::default() });
    [1, 3, 8, 12, 24, 256].map(|size| base.paged(size)).into_iter().chain(gaps).chain([head_first]).collect()
}
