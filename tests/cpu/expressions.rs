//! Custom scores and masks, both compiled in and interpreted.

use attn_reference::Site;
use attnsmith::{Cpu, KernelSet, Kernels, View};

use crate::harness::{Case, Extras, noise};

attnsmith::attention! {
    name: every_operation,
    dtype: f32,
    head_dim: 64,
    params: { gain: f32, period: i32, flip: bool, table: [[f32]], order: [i32] },
    score: {
        let distance = (q_pos - kv_pos).abs();
        let far = (distance + 1) as f32;
        let bucket = (far.ln() * 2.0).floor() as i32;
        let shaped = if flip && kv_pos % period == 0 { -score } else { (score * gain).tanh() };
        let decay = (-far.sqrt() / 4.0).exp().max(0.25).min(0.75) + (far < 9.0) as i32 as f32 * score.abs();
        shaped * decay + table[head][bucket] - table[batch + kv_pos % 2][order[kv_pos] / period]
    },
    mask: (-(q_idx - kv_pos)).max(-7).min(q_len) != 3 && (order[kv_pos] <= kv_len - 9 || kv_pos * 2 < q_idx),
}

attnsmith::attention! {
    name: documents,
    dtype: f32,
    head_dim: 64,
    params: { document: [i32] },
    mask: document[q_pos] == document[kv_pos],
}

attnsmith::attention! {
    name: reach_by_head,
    dtype: f32,
    head_dim: 64,
    params: { reach: [i32] },
    mask: (q_pos - kv_pos).abs() <= reach[head] || kv_pos < 2,
}

/// Checks the variant with its generated stage and without, and that the two agree to the bit.
#[track_caller]
fn check_both(case: &Case, kernels: KernelSet, extras: Extras<'_>) {
    let interpreted = case.check_with(&extras);
    let compiled = case.check_with(&Extras { kernels: Some(Kernels::builtin().with(kernels)), ..extras });
    assert!(interpreted.kernel.contains("interpreted") && !compiled.kernel.contains("interpreted"));
    assert!(interpreted.out == compiled.out && interpreted.lse == compiled.lse, "they differ for {case:?}");
}

#[test]
fn every_operation_means_what_it_does_in_rust() {
    let (table, order): (_, Vec<i32>) = (noise(8, 4 * 16), (0..300).map(|key| key * 7 % 300).collect());
    let entry = |row: i32, column: i32| f64::from(table[row as usize * 16 + column.min(15) as usize]);
    let score = |at: Site, score: f64| {
        let far = f64::from((at.q_pos - at.kv_pos).abs() + 1);
        let shaped = if at.kv_pos % 23 == 0 { -score } else { (score * 0.5).tanh() };
        let decay = (-far.sqrt() / 4.0).exp().clamp(0.25, 0.75) + f64::from(far < 9.0) * score.abs();
        shaped * decay + entry(at.head, (far.ln() * 2.0) as i32)
            - entry(at.batch + at.kv_pos % 2, order[at.kv_pos as usize] / 23)
    };
    let visible = |at: Site| {
        (at.kv_pos - at.q_idx).clamp(-7, at.q_len) != 3
            && (order[at.kv_pos as usize] <= at.kv_len - 9 || at.kv_pos * 2 < at.q_idx)
    };
    for lens in [[60, 300], [1, 129]] {
        let params = vec![
            ("gain", 0.5.into()),
            ("period", 23.into()),
            ("flip", true.into()),
            ("table", View::new(&table, &[4, 16]).unwrap().into()),
            ("order", View::new(&order, &[300]).unwrap().into()),
        ];
        let options = every_operation::options();
        let extras = Extras { options, params, score: Some(&score), visible: Some(&visible), ..Extras::default() };
        check_both(&Case { batch: 2, ..Case::new([4, 2], lens, 64) }, every_operation::KERNELS, extras);
    }
}

/// Each token's document: one of two whole tiles, then short ones.
fn document_of_each(tokens: i32) -> Vec<i32> {
    (0..tokens).map(|token| if token < 256 { 0 } else { token / 100 }).collect()
}

fn with_documents(document: &[i32]) -> Extras<'_> {
    let params = vec![("document", View::new(document, &[document.len()]).unwrap().into())];
    Extras { options: documents::options(), params, ..Extras::default() }
}

#[test]
fn documents_are_kept_apart_by_the_block_map() {
    let document = document_of_each(600);
    let visible = |at: Site| document[at.q_pos as usize] == document[at.kv_pos as usize];
    let extras = Extras { visible: Some(&visible), ..with_documents(&document) };
    check_both(&Case::new([4, 2], [600; 2], 64), documents::KERNELS, extras);
}

#[test]
fn a_map_that_would_outgrow_its_room_has_larger_cells() {
    let document = document_of_each(36_000);
    let (case, extras) =
        (Case { scale: Some(0.0), ..Case::new([1, 1], [document.len(); 2], 8) }, with_documents(&document));
    // With a scale of 0, a row's LSE is the log of how many keys it sees.
    let lse = case.run(&Cpu::new(), &case.qkv(&extras), &extras).lse;
    let sizes = document.chunk_by(i32::eq).flat_map(|tokens| tokens.iter().map(|_| tokens.len() as f32));
    assert!(lse.iter().map(|lse| lse.exp().round()).eq(sizes));
}

#[test]
fn heads_of_one_group_may_have_different_masks() {
    let reach = [0, 200, 40, 3];
    let visible = |at: Site| (at.q_pos - at.kv_pos).abs() <= reach[at.head as usize] || at.kv_pos < 2;
    for lens in [[150, 500], [1, 1200]] {
        let params = vec![("reach", View::new(&reach, &[4]).unwrap().into())];
        let extras = Extras { options: reach_by_head::options(), params, visible: Some(&visible), ..Extras::default() };
        check_both(&Case::new([4, 2], lens, 64), reach_by_head::KERNELS, extras);
    }
}
