//! Values that break a careless softmax.

use attnsmith::{Cpu, DType, View};

use crate::harness::{Case, Extras, TYPES, floats, tensor};

/// A size for the packed loops, one for the direct ones, and one whose keys are split.
const LENS: [[usize; 2]; 3] = [[40, 200], [1, 200], [2, 1100]];

#[test]
fn any_finite_scale_is_legal() {
    for (dtype, lens) in TYPES.into_iter().zip(LENS) {
        for scale in [0.0, -0.0, -0.3, 1e-30, 4.0] {
            Case { dtype, causal: true, scale: Some(scale), ..Case::new([4, 2], lens, 64) }.check();
        }
    }
}

#[test]
fn huge_logits_pick_one_value() {
    for (lens, scale) in LENS.into_iter().zip([1e30, -1e30, 1e30]) {
        let case = Case { scale: Some(scale), ..Case::new([1, 1], lens, 64) };
        let qkv = case.qkv(&Extras::default());
        let values = floats(&qkv[2]);
        for cpu in Cpu::paths() {
            let out = case.run(&cpu, &qkv, &Extras::default()).out;
            assert!(out.chunks(64).all(|row| values.chunks(64).any(|value| value == row)), "{cpu:?}");
        }
    }
}

#[test]
fn the_lowest_float_is_added_and_minus_infinity_hides() {
    for lens in LENS {
        let patterns: [fn(usize) -> f32; 4] = [
            |_| f32::MIN,
            |_| f32::NEG_INFINITY,
            |key| if key < 150 { f32::MIN } else { 0.0 },
            |key| if key % 3 == 0 { f32::MIN } else { f32::NEG_INFINITY },
        ];
        let bias: Vec<f32> = patterns.iter().flat_map(|pattern| (0..lens[1]).map(pattern)).collect();
        for dtype in TYPES {
            Case { dtype, ..Case::new([4, 4], lens, 64) }.check_with(&Extras {
                mask: Some(View::new(&bias, &[4, 1, lens[1]]).unwrap().untyped()),
                bias: Some(&|at| bias[at.head as usize * lens[1] + at.kv_pos as usize].into()),
                ..Extras::default()
            });
        }
    }
}

#[test]
fn soft_caps_slopes_and_sinks_combine() {
    for (dtype, lens) in TYPES.into_iter().flat_map(|dtype| LENS.map(|lens| (dtype, lens))) {
        let case = Case { dtype, causal: true, ..Case::new([4, 2], lens, 64) };
        let sinks = Some(vec![0.0, 90.0, f32::NEG_INFINITY, -90.0]);
        Case { softcap: Some(50.0), ..case.clone() }.check();
        Case { sinks: sinks.clone(), first: Some(-1), ..case.clone() }.check();
        Case { softcap: Some(1.5), alibi: true, sinks, ..case }.check();
    }
}

#[test]
fn a_sink_counts_once_however_the_keys_are_split() {
    let case = Case { sinks: Some(vec![0.0]), scale: Some(0.0), ..Case::new([1, 1], [1, 1024], 64) };
    let padding: Vec<bool> = (0..1024).map(|key| [5, 600, 1023].contains(&key)).collect();
    let extras = Extras { key_padding: Some(View::new(&padding, &[1, 1024]).unwrap()), ..Extras::default() };
    let [q, k, v] = case.qkv(&extras);
    let qkv = [q, k, tensor(DType::F32, &vec![1.0; 1024 * 64], v.shape())];
    for cpu in Cpu::paths() {
        let got = case.run(&cpu, &qkv, &extras);
        assert_eq!((got.out, got.lse), (vec![0.75; 64], vec![4f32.ln()]));
    }
}

#[test]
fn nan_reaches_the_rows_that_see_it_and_no_others() {
    for (dtype, lens) in TYPES.into_iter().zip([[40, 200], [3, 200], [40, 1100]]) {
        let case = Case { dtype, causal: true, ..Case::new([1, 1], lens, 64) };
        let poisoned = Extras { poisoned: Some(&|_, key| key == lens[1] - 2), ..Extras::default() };
        for (cpu, bad) in Cpu::paths().iter().flat_map(|cpu| [(cpu, 1), (cpu, 2)]) {
            let mut qkv = case.qkv(&Extras::default());
            std::mem::swap(&mut qkv[bad], &mut case.qkv(&poisoned)[bad]);
            let out = case.run(cpu, &qkv, &poisoned).out;
            let (before, after) = out.split_at((lens[0] - 2) * 64);
            assert!(before.iter().all(|x| x.is_finite()) && after.iter().all(|x| x.is_nan()), "{cpu:?} {case:?}");
        }
    }
}
