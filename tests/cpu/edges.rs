//! Sizes on both sides of each blocking factor.

use attnsmith::__private::runtime::cpu::loops::{BAND_ROWS, KEY_STEP, TILE_KEYS};

use crate::harness::{Case, TYPES};

fn around(edges: &[usize]) -> Vec<usize> {
    edges.iter().flat_map(|edge| [edge - 1, *edge, edge + 1]).collect()
}

#[test]
fn rows_around_strips_bands_and_blocks() {
    for (dtype, causal) in TYPES.into_iter().zip([true, false, true]) {
        for q_len in around(&[2, 5, 12, 16, BAND_ROWS, 2 * BAND_ROWS, 4 * BAND_ROWS, 16 * BAND_ROWS]) {
            Case { dtype, causal, ..Case::new([2, 2], [q_len, 150], 64) }.check();
        }
    }
}

#[test]
fn keys_around_vectors_panels_tiles_and_splits() {
    for dtype in TYPES {
        for kv_len in around(&[1, 4, 8, 16, KEY_STEP, TILE_KEYS, TILE_KEYS + KEY_STEP, 4 * TILE_KEYS, 6 * TILE_KEYS]) {
            for q_len in [1, 17] {
                Case { dtype, causal: q_len > 1, ..Case::new([3, 1], [q_len, kv_len], 64) }.check();
            }
        }
    }
}

#[test]
fn head_dims_that_are_specialised_whole_vectors_or_neither() {
    let equal = [1, 2, 3, 7, 8, 15, 16, 17, 24, 33, 40, 72, 80, 96, 127, 128, 256, 1023, 1024].map(|dim| [dim; 2]);
    for dims in equal.into_iter().chain([[192, 128], [64, 5], [6, 64], [64, 160]]) {
        for (dtype, q_len) in TYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 11)]) {
            Case { dtype, dims, ..Case::new([4, 2], [q_len, 139], 0) }.check();
        }
    }
}

#[test]
fn groups_of_any_size_share_their_keys() {
    for group in [1, 2, 3, 4, 5, 7, 12, 13, 32, 71] {
        for (dtype, q_len) in TYPES.into_iter().zip([1, 2, 11]) {
            Case { dtype, batch: 2, causal: true, alibi: true, ..Case::new([2 * group, 2], [q_len, 70], 128) }.check();
        }
    }
}

#[test]
fn ragged_batches_mix_prefill_decoding_and_empty_sequences() {
    let mixed = [[1, 300], [0, 5], [97, 97], [3, 0], [0, 0], [1, 1], [48, 130], [200, 33], [0, 1]];
    let mostly_decoding = [[1, 900], [1, 3], [0, 700], [40, 1100], [1, 513]];
    for dtype in TYPES {
        for sequences in [&mixed[..], &mostly_decoding] {
            for causal in [false, true] {
                Case { dtype, causal, ..Case::ragged([4, 2], sequences, 64) }.check();
            }
        }
    }
}

#[test]
fn a_few_blocks_over_many_keys_are_split_too() {
    for (dtype, heads, q_len) in [(TYPES[0], [71, 1], 1), (TYPES[2], [2, 1], 70)] {
        Case { dtype, causal: true, ..Case::new(heads, [q_len, 1800], 16) }.check();
    }
}

#[test]
fn keys_past_kv_lens_are_never_read() {
    for (dtype, q_len) in TYPES.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 30)]) {
        for dim in [64, 20] {
            let kv_lens = Some(vec![0, 1, 127, 129, 599]);
            Case { dtype, batch: 5, causal: true, kv_lens, ..Case::new([2, 1], [q_len, 600], dim) }.check();
        }
    }
}

#[test]
fn weights_are_returned_for_every_key() {
    for (dtype, lens) in TYPES.into_iter().zip([[70, 300], [1, 700], [30, 129]]) {
        let case = Case { dtype, batch: 2, probs: true, ..Case::new([4, 2], lens, 64) };
        case.check();
        let (kv_lens, sinks) = (Some(vec![lens[1] as i32 - 9, 0]), Some(vec![1.0, -1.0, 0.0, 3.0]));
        Case { causal: true, window: [Some(40), None], kv_lens, sinks, ..case }.check();
    }
    Case { probs: true, ..Case::new([1, 1], [3, 0], 8) }.check();
}
