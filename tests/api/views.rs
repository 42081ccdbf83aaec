use std::collections::HashSet;

use attnsmith::{Cpu, DType, Tensor, View, ViewMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{assert_invalid, zeros};

#[test]
fn a_shape_must_match_its_data() {
    assert_invalid(View::new(&[0f32; 6], &[2, 4]), &["8 elements", "has 6"]);
    assert_invalid(View::new(&[0f32; 1], &[1; 5]), &["5 axes"]);
    assert_invalid(View::new(&[0f32; 0], &[1 << 32, 1 << 32]), &["more bytes"]);
    assert_invalid(Tensor::from_bytes(&Cpu::new(), DType::F16, &[0; 5], &[3]), &["6 bytes", "5 bytes"]);
}

#[test]
fn strides_must_stay_inside_the_data() {
    let view = View::new(&[0f32; 12], &[12]).unwrap();
    assert!(view.restride(1, &[3, 3], &[4, 1]).is_ok());
    assert_invalid(view.restride(2, &[3, 3], &[4, 1]), &["spans 11", "has 10"]);
    assert_invalid(view.restride(13, &[0], &[1]), &["offset 13"]);
    assert_invalid(view.restride(0, &[3], &[usize::MAX / 2 + 1]), &["more bytes"]);
    assert_invalid(view.restride(0, &[3, 3], &[1]), &["one entry for each axis"]);
    assert_invalid(view.transpose(0, 1), &["axes 0 and 1"]);
}

#[test]
fn only_an_input_may_overlap_itself() {
    let mut data = [0f32; 12];
    assert!(View::new(&data, &[12]).unwrap().restride(0, &[3, 4], &[0, 1]).is_ok());
    assert_invalid(ViewMut::new(&mut data, &[12]).unwrap().restride(0, &[3, 4], &[3, 1]), &["overlaps"]);
}

#[test]
fn a_tensor_keeps_its_type() {
    assert_invalid(zeros::<f32>(&[1]).view().untyped().typed::<i32>(), &["f32", "i32"]);
    let bools = Tensor::from_bytes(&Cpu::new(), DType::Bool, &[2], &[1]).unwrap();
    assert_invalid(bools.typed::<bool>().unwrap().to_vec(), &["neither 0 nor 1"]);
}

#[test]
fn a_raw_address_must_be_aligned_and_not_null() {
    for address in [0, 4098] {
        // SAFETY: no view is made, and none would be read.
        assert_invalid(unsafe { View::<Cpu>::from_raw(address, DType::F32, &[1], &[1]) }, &["address"]);
    }
}

#[test]
fn a_tensor_too_large_for_memory_is_an_error() {
    assert!(Tensor::<Cpu, f32>::zeros(&Cpu::new(), &[1 << 29, 1 << 29]).unwrap_err().to_string().contains("memory"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_accepted_view_is_in_bounds_and_an_accepted_output_has_no_overlap(
        offset in 0..20usize,
        axes in vec((0..4usize, 0..24usize), 0..=4),
    ) {
        let mut data = [0f32; 64];
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        let positions = axes.iter().fold(vec![offset], |outer, &(len, stride)| {
            outer.into_iter().flat_map(|start| (0..len).map(move |at| start + at * stride)).collect()
        });
        let in_bounds = positions.iter().all(|&at| at < data.len());
        prop_assert_eq!(View::new(&data, &[64]).unwrap().restride(offset, &shape, &strides).is_ok(), in_bounds);
        if ViewMut::new(&mut data, &[64]).unwrap().restride(offset, &shape, &strides).is_ok() {
            prop_assert!(in_bounds && positions.iter().collect::<HashSet<_>>().len() == positions.len());
        }
    }
}
