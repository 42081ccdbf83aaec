//! Tiles that are skipped, run unmasked or masked.

use std::time::Instant;

use attn_reference::Site;
use attnsmith::{Cpu, Options, View};

use crate::harness::{Case, Extras, TYPES, floats, noise, tensor};

/// The element that a right-aligned mask of `shape` has for a score.
fn index(shape: [usize; 4], at: Site) -> usize {
    let coordinates = [at.batch, at.head, at.q_idx, at.kv_pos];
    shape.iter().zip(coordinates).fold(0, |index, (&len, at)| index * len + at as usize % len)
}

#[test]
fn windows_end_on_and_between_steps() {
    for reach in [0, 1, 31, 32, 100, 128, 300] {
        for (dtype, lens) in TYPES.into_iter().zip([[200, 420], [1, 1500], [130, 100]]) {
            let case = Case { dtype, ..Case::new([2, 1], lens, 16) };
            Case { causal: true, window: [Some(reach), None], ..case.clone() }.check();
            Case { first: Some(50), window: [Some(reach), Some(reach / 2)], ..case }.check();
        }
    }
}

#[test]
fn queries_sit_anywhere_among_the_keys() {
    for first in [-200, -30, 0, 1, 127, 290, 1000] {
        Case { causal: true, first: Some(first), ..Case::new([2, 2], [100, 300], 16) }.check();
    }
}

#[test]
fn boolean_masks_broadcast_on_each_axis() {
    for [q_len, kv_len] in [[70, 400], [2, 700]] {
        for broadcast in 0..16 {
            let full = [2, 4, q_len, kv_len];
            let shape: [usize; 4] = std::array::from_fn(|axis| if broadcast >> axis & 1 == 1 { 1 } else { full[axis] });
            let coin = noise(5, shape.iter().product());
            // Regions that are hidden, shown and mixed, and that move with the batch and the head.
            let flags: Vec<bool> = (0..coin.len())
                .map(|at| {
                    let (key, query, plane) = (at % shape[3], at / shape[3] % shape[2], at / shape[3] / shape[2]);
                    [true, false, coin[at] > 0.0][(key / 128 + query / 32 + plane / 3) % 3]
                })
                .collect();
            Case { batch: 2, causal: broadcast % 3 == 0, ..Case::new([4, 2], [q_len, kv_len], 16) }.check_with(
                &Extras {
                    mask: Some(View::new(&flags, &shape).unwrap().untyped()),
                    visible: Some(&|at| flags[index(shape, at)]),
                    ..Extras::default()
                },
            );
        }
    }
}

#[test]
fn a_mask_may_be_transposed_and_inverted() {
    let hidden: Vec<bool> = noise(6, 200 * 40).into_iter().map(|coin| coin > 1.0).collect();
    Case::new([2, 1], [40, 200], 16).check_with(&Extras {
        options: Options::new().true_hides(true),
        mask: Some(View::new(&hidden, &[200, 40]).unwrap().transpose(0, 1).unwrap().untyped()),
        visible: Some(&|at| !hidden[(at.kv_pos * 40 + at.q_idx) as usize]),
        ..Extras::default()
    });
}

#[test]
fn additive_masks_of_each_type_are_added() {
    for (mask_type, q_len) in TYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 50)]) {
        let shape = [1, 2, q_len, 150];
        let values = noise(7, 2 * q_len * 150).into_iter().map(|x| if x > 1.0 { f32::NEG_INFINITY } else { x });
        let mask = tensor(mask_type, &values.collect::<Vec<_>>(), &shape);
        let values = floats(&mask);
        Case::new([2, 1], [q_len, 150], 16).check_with(&Extras {
            mask: Some(mask.view()),
            bias: Some(&|at| values[index(shape, at)].into()),
            ..Extras::default()
        });
    }
}

#[test]
fn padded_keys_may_hold_nan() {
    let is_real = |batch: usize, key: usize| [key >= 141, key < 77, key % 5 != 2, false][batch];
    let padding: Vec<bool> = (0..4 * 600).map(|at| is_real(at / 600, at % 600)).collect();
    for (dtype, q_len) in TYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 33)]) {
        for dim in [64, 10] {
            Case { dtype, batch: 4, ..Case::new([2, 1], [q_len, 600], dim) }.check_with(&Extras {
                key_padding: Some(View::new(&padding, &[4, 600]).unwrap()),
                visible: Some(&|at| is_real(at.batch as usize, at.kv_pos as usize)),
                poisoned: Some(&|batch, key| !is_real(batch, key)),
                ..Extras::default()
            });
        }
    }
}

#[test]
fn ragged_sequences_have_their_own_cells_in_the_map() {
    let sequences = [[5, 140], [40, 300], [0, 9], [17, 260], [33, 128]];
    let shape = [5, 1, 40, 300];
    let flags: Vec<bool> =
        (0..5 * 40 * 300).map(|at| (at % 300 / 128 + at / 300 % 40 / 16 + at / 12_000) % 2 == 0).collect();
    Case::ragged([2, 1], &sequences, 16).check_with(&Extras {
        mask: Some(View::new(&flags, &shape).unwrap().untyped()),
        visible: Some(&|at| flags[index(shape, at)]),
        ..Extras::default()
    });
}

/// Both masks show a 64th of the scores at most, so a quarter of the time leaves room for a busy machine.
#[test]
fn time_falls_with_the_density() {
    let dense = Case::new([2, 1], [480, 1 << 15], 16);
    let qkv = dense.qkv(&Extras::default());
    let time = |case: &Case, extras: &Extras<'_>| {
        let once = |_| {
            let start = Instant::now();
            case.run(&Cpu::new().with_team(1, |_, worker| worker(0)), &qkv, extras);
            start.elapsed()
        };
        (0..5).map(once).min().unwrap()
    };
    let padding: Vec<bool> = (0..1 << 15).map(|key| key / 128 % 64 == 9).collect();
    let padded = Extras { key_padding: Some(View::new(&padding, &[1, 1 << 15]).unwrap()), ..Extras::default() };
    let windowed = Case { causal: true, window: [Some(255), None], ..dense.clone() };
    let limit = time(&dense, &Extras::default()) / 4;
    assert!(time(&windowed, &Extras::default()) < limit, "intervals skip too little");
    assert!(time(&dense, &padded) < limit, "the block map skips too little");
}
