//! Few queries over many keys: packed heads, split keys and drafts.

use anyhow::Result;
use attnsmith::{DType, Device, Layout};

use super::paged::serving_shapes;
use super::pitfalls::require_three_quarters;
use super::{Check, bf16_128, f16_64};
use crate::Rig;
use crate::case::{Case, Values};
use crate::data::Data;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let (paged, contiguous) = (bf16_128().causal().paged(16), f16_64().layout(Layout::Bsnd));
    let (paged_tree, contiguous_tree) =
        (Case { tree: true, ..bf16_128().paged(16) }, Case { tree: true, ..contiguous.causal() });
    let mut checks = vec![
        Check::tiny("decode", "contiguous", contiguous.heads(8, 2).dense(2, 1, 200).kv_lens(&[200, 65])),
        Check::tiny("decode", "split", paged.heads(4, 1).dense(1, 2, 1100)),
        Check::tiny("decode", "tree", paged_tree.heads(4, 1).dense(2, 6, 70).kv_lens(&[70, 6])),
        Check::of("decode::tree_paged", paged_tree, trees).quick(),
        Check::of("decode::tree_contiguous", contiguous_tree, trees),
        Check::of(
            "decode::tree_window_alibi",
            Case { tree: true, alibi: true, ..f16_64().paged(16).window(40) },
            serving_shapes,
        ),
        Check::of("decode::magnitudes", paged.clone(), magnitudes),
        Check::new("decode::sink_under_split_kv", sink_under_split_kv),
        Check::of("decode::f32", Case::new(DType::F32, 64).causal().paged(16), long),
    ];
    for (storage, base) in [("paged", paged), ("contiguous", contiguous)] {
        let groups: [(_, fn(&Case) -> _); 4] =
            [("gqa", gqa), ("queries", queries), ("lengths", lengths), ("long", long)];
        checks.extend(groups.map(|(name, cases)| {
            Check::of(format!("decode::{name}_{storage}"), base.clone(), cases).quick_if(name == "long")
        }));
    }
    checks
}

/// Every ratio that models have, and those next to the sizes of tiles.
fn gqa(base: &Case) -> Vec<Case> {
    let ratios = (1..=9).chain([12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 71, 96, 127, 128]);
    let case = |ratio: usize| {
        let kv_heads = if ratio <= 17 { 2 } else { 1 };
        base.heads(ratio * kv_heads, kv_heads).dense(2, 1 + usize::from(ratio.is_multiple_of(3)), 90).kv_lens(&[90, 31])
    };
    ratios.map(case).collect()
}

fn queries(base: &Case) -> Vec<Case> {
    let case = |q_len: usize| {
        let base = base.heads([1, 4, 7, 8][q_len % 4], 1).dense(2, q_len, 140).kv_lens(&[129 + q_len / 2, q_len]);
        if q_len.is_multiple_of(2) { base.values(Values::Counting) } else { base }
    };
    let each_length: Vec<_> = (1..=20).map(|q_len| (q_len, 50 + 3 * q_len)).collect();
    (1..=20).map(case).chain([base.heads(4, 1).ragged(&each_length)]).collect()
}

/// One short of, at and one past the ends of blocks and splits, in a batch and alone.
fn lengths(base: &Case) -> Vec<Case> {
    let around = |edges: &[usize]| edges.iter().flat_map(|edge| [edge - 1, *edge, edge + 1]).collect::<Vec<_>>();
    let (base, short) = (base.heads(4, 1).values(Values::Counting), around(&[1, 16, 32, 64, 128, 256]));
    let alone = around(&[512, 1024, 2048]).into_iter().map(|keys| base.dense(1, 1 + keys % 2 * 2, keys));
    alone
        .chain([base.dense(short.len(), 1, 257).kv_lens(&short), base.dense(3, 2, 1025).kv_lens(&around(&[1024]))])
        .collect()
}

/// Long enough that every device splits the keys, with splits that get nothing.
fn long(base: &Case) -> Vec<Case> {
    vec![
        base.heads(8, 1).dense(1, 1, 20_011),
        base.heads(4, 2).dense(3, 3, 3000).kv_lens(&[5, 2999, 0]),
        base.heads(4, 1).ragged(&[(1, 3), (1, 4099), (2, 700)]).values(Values::Counting),
    ]
}

/// The splits' maxima lie far apart.
fn magnitudes(base: &Case) -> Vec<Case> {
    let base = base.heads(4, 1).dense(1, 1, 3000);
    let ramps = [60.0, -60.0, -20_000.0].map(|rise| base.values(Values::Rising(rise)));
    [0.0, -0.2, 3.0].map(|scale| Case { scale: Some(scale), ..base.clone() }).into_iter().chain(ramps).collect()
}

fn trees(base: &Case) -> Vec<Case> {
    let base = base.heads(8, 2);
    vec![
        base.dense(4, 7, 300).kv_lens(&[300, 7, 0, 131]),
        base.dense(1, 16, 2050).values(Values::Counting),
        base.dense(1, 70, 260),
        base.ragged(&[(5, 260), (1, 64), (0, 3), (20, 20), (13, 1030)]),
    ]
}

/// Three visible keys with V = 1, and a sink with the same logit as each.
fn sink_under_split_kv<D: Device>(rig: &Rig<D>) -> Result<()> {
    let base = Case { sinks: true, ..f16_64().causal().heads(1, 1).paged(16).values(Values::Ones) };
    let first_three = Case { align: attnsmith::Align::Offset(2), ..base.window(1 << 20).dense(1, 1, 16_384) };
    [base.window(2).dense(1, 1, 1024), first_three]
        .iter()
        .try_for_each(|case| require_three_quarters(rig, case, &Data::new(case)))
}
