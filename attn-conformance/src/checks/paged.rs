//! Paged caches, and every variant over them.

use anyhow::{Result, ensure};
use attnsmith::{Align, DType, Device, Layout};

use super::variants::{everything, keeps_scores};
use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Memory, Values};
use crate::custom::named;
use crate::data::Data;
use crate::features::Pages;
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::staged::Staged;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (base, narrow) = (bf16_128().causal().heads(4, 2).paged(16), f16_64().paged(16));
    let blocks = Some(Mask::new(DType::Bool, Pattern::Blocks, "b1qk"));
    vec![
        Check::tiny("paged", "decode", base.dense(2, 1, 150).kv_lens(&[150, 37])),
        Check::tiny("paged", "prefill", base.heads(1, 1).dense(1, 140, 170)),
        Check::tiny("paged", "mixed", base.heads(2, 1).paged(3).ragged(&[(70, 100), (1, 40), (0, 9), (2, 0)])),
        Check::of("paged::page_sizes_bf16_causal", base.clone(), page_sizes).quick(),
        Check::of("paged::page_sizes_f16", narrow.clone(), page_sizes),
        Check::of("paged::f32", Case::new(DType::F32, 64).causal().paged(3), serving_shapes),
        Check::of("paged::strides", base.clone(), strides).quick(),
        Check::of("paged::unaligned", base.clone(), unaligned),
        Check::of("paged::mixed_batches", base.clone(), mixed_batches).quick(),
        Check::of("paged::empty", base.clone(), empty),
        Check::of("paged::offsets_past_2_31", narrow.clone(), far_pages),
        Check::cases("paged::dims", || dims(&[(256, 256), (192, 128), (80, 80)])),
        Check::cases("paged::dims_odd_and_wide", || dims(&[(20, 7), (512, 512)])),
        Check::of("paged::window", base.clone(), windows).quick(),
        Check::of(
            "paged::sinks_window",
            Case { sinks: true, ..narrow.causal().heads(4, 1).window(127) },
            serving_shapes,
        ),
        Check::of("paged::alibi_softcap", Case { alibi: true, softcap: Some(2.0), ..base.clone() }, serving_shapes),
        Check::of("paged::mask", Case { mask: blocks, ..narrow.clone() }, serving_shapes),
        Check::of("paged::custom_mask", Case { custom: named("gap_in_the_middle"), ..narrow.clone() }, serving_shapes),
        Check::of("paged::all_at_once", everything(DType::Bf16).paged(16), serving_shapes).quick(),
        Check::of("paged::probs", Case { probs: true, ..base.dense(2, 5, 131).kv_lens(&[131, 33]) }, |case| {
            vec![case.clone()]
        }),
        Check::new("paged::no_dense_copy", move |rig| no_dense_copy(rig, &base)),
    ]
}

/// Decoding, drafts, a chunk that extends a prefix, and all of them in one batch with idle rows.
pub fn serving_shapes(base: &Case) -> Vec<Case> {
    let mut cases = vec![
        base.layout(Layout::Bsnd).dense(3, 1, 1300).kv_lens(&[1300, 0, 257]),
        base.dense(2, 5, 300).kv_lens(&[300, 33]),
        base.dense(1, 140, 400),
        Case { spare_tokens: 3, ..base.ragged(&[(1, 513), (130, 200), (0, 40), (4, 77), (1, 0), (1, 1)]) },
    ];
    cases.extend(keeps_scores(base).then(|| base.ragged(&[(1, 700), (3, 321), (70, 321)]).values(Values::Counting)));
    cases
}

pub fn page_sizes(base: &Case) -> Vec<Case> {
    let cases = |size| {
        let base = base.paged(size);
        [base.dense(3, 1, 520).kv_lens(&[520, 256, 65]), base.heads(2, 1).ragged(&[(140, 300), (2, 129)])]
    };
    [1, 3, 16, 64, 256].into_iter().flat_map(cases).collect()
}

/// The cache layouts of engines: heads within a page, heads outermost, and K and V in one buffer.
pub fn strides(base: &Case) -> Vec<Case> {
    let cache = |k, v| Memory { k, v, ..Memory::default() };
    let memories = [
        Memory::all(Strides::Gapped),
        cache(Strides::Exchanged(1, 2), Strides::Exchanged(1, 2)),
        cache(Strides::Outermost(2), Strides::Compact),
        cache(Strides::Interleaved(0), Strides::Interleaved(1)),
    ];
    let cases = |(memory, size)| {
        let base = base.paged(size).memory(memory);
        [base.dense(2, 1, 200).kv_lens(&[200, 70]), base.ragged(&[(130, 150), (1, 20)])]
    };
    memories.into_iter().zip([16, 128, 5, 64]).flat_map(cases).collect()
}

pub fn unaligned(base: &Case) -> Vec<Case> {
    let memories = [Memory { k: Strides::OffByOne, ..Memory::default() }, Memory::all(Strides::OddGaps)];
    memories.map(|memory| base.ragged(&[(20, 50), (1, 70)]).memory(memory)).into()
}

fn mixed_batches(base: &Case) -> Vec<Case> {
    let decoding = (0..150).map(|at| (at % 5 / 2 + usize::from(at % 10 == 0), at * 37 % 90));
    let crowd: Vec<_> = [(260, 260)].into_iter().chain(decoding).chain([(65, 500)]).collect();
    vec![
        base.heads(8, 2).ragged(&[(1, 4100), (200, 333), (0, 0), (17, 1000), (1, 16), (0, 300), (129, 129)]),
        // Too little prefill for a GPU to be shared with it.
        base.heads(2, 1).ragged(&[(1, 4100), (17, 17), (2, 2500)]),
        base.heads(2, 1).ragged(&crowd),
        Case { spare_tokens: 140, lse: false, ..base.ragged(&[(1, 300), (1, 0), (1, 17)]) },
        Case { align: Align::TopLeft, ..base.ragged(&[(1, 300), (70, 40), (5, 90)]) },
        base.ragged(&[(9, 3), (140, 60)]),
    ]
}

fn empty(base: &Case) -> Vec<Case> {
    let no_pages = Case { pages: Some(Pages { size: 16, spare: 0 }), ..base.dense(2, 1, 0) };
    let no_sequences = Case { spare_tokens: 3, ..base.ragged(&[]) };
    vec![
        no_pages,
        base.dense(3, 1, 40).kv_lens(&[0; 3]),
        base.dense(2, 0, 3),
        base.ragged(&[(0, 9), (130, 0)]),
        no_sequences,
    ]
}

/// The cache has three pages, of which the last starts past element 2^31.
fn far_pages(base: &Case) -> Vec<Case> {
    let base = Case { pages: Some(Pages { size: 64, spare: 0 }), ..base.clone() };
    let far = |k, v, q_len| base.dense(1, q_len, 190).memory(Memory { k, v, ..Memory::default() });
    vec![far(Strides::Far(0), Strides::Compact, 1), far(Strides::Compact, Strides::Far(0), 70)]
}

fn dims(dims: &[(usize, usize)]) -> Vec<Case> {
    let cases = |&(qk_dim, v_dim)| {
        let base =
            Case { v_dim, ..Case::new(DType::Bf16, qk_dim).causal().paged(16).memory(Memory::all(Strides::Gapped)) };
        [base.heads(4, 2).dense(2, 1, 300).kv_lens(&[300, 70]), base.ragged(&[(70, 150), (2, 33)])]
    };
    dims.iter().flat_map(cases).collect()
}

/// The pages before a window are gone, and their entries hold garbage.
fn windows(base: &Case) -> Vec<Case> {
    let counted = |(keys, size)| {
        base.heads(2, 1).window(keys).paged(size).ragged(&[(1, 700), (4, 513), (140, 600)]).values(Values::Counting)
    };
    let past_the_keys = Case { align: Align::Offset(500), ..base.window(10).dense(1, 3, 100) };
    let edges = [(0, 1), (15, 16), (16, 16), (127, 3), (300, 256), (1 << 31, 64)].map(counted);
    serving_shapes(&base.window(100)).into_iter().chain(edges).chain([past_the_keys]).collect()
}

/// A kernel that gathered the cache into a dense tensor would need a workspace that grows as the cache does.
pub fn no_dense_copy<D: Device>(rig: &Rig<D>, base: &Case) -> Result<()> {
    let [short, long] = [2048, 4096].map(|keys| base.dense(1, 1, keys));
    let added_bytes = 2048 * base.kv_heads * base.qk_dim * base.dtype.size();
    for (short, long) in workspaces(rig, &short)?.into_iter().zip(workspaces(rig, &long)?) {
        ensure!(long < short + added_bytes / 2, "the workspace grows from {short} to {long} bytes with the cache");
    }
    Ok(())
}

/// The bytes that each target asks for.
pub fn workspaces<D: Device>(rig: &Rig<D>, case: &Case) -> Result<Vec<usize>> {
    let data = Data::inputs(case);
    let bytes =
        |target| Ok(rig.plan(target, case, &data, &Staged::new(&target.device, case, &data)?)?.workspace_bytes());
    rig.targets.iter().map(bytes).collect()
}
