//! The suite's own tests: results that are slightly wrong must fail it.

use attnsmith::{Align, DType};

use crate::case::{Case, Values};
use crate::data::Data;
use crate::judge::{Judge, Written};
use crate::memory::{Stored, Strides};
use crate::{Rig, cpu_targets};

/// The complaint about `ran`'s result, after `spoil`, as an answer to `asked`.
#[track_caller]
fn complaint(asked: &Case, ran: &Case, spoil: impl FnOnce(&mut Written)) -> String {
    let rig = Rig::new(cpu_targets());
    let mut written = rig.run(&rig.targets[0], ran, &Data::new(ran), Ok).unwrap();
    spoil(&mut written);
    Judge::new(asked, &Data::new(asked)).check(&written).unwrap_err().to_string()
}

fn values<'a>(written: &'a mut Written, name: &str) -> &'a mut [f32] {
    &mut written.tensors.get_mut(name).unwrap().values
}

fn coarsest() -> Case {
    Case::new(DType::Bf16, 64)
}

#[test]
fn one_key_too_many_among_a_thousand_fails() {
    let asked = Case { window_left: Some(1000), ..coarsest().causal().dense(1, 8, 2000).values(Values::Counting) };
    let ran = Case { window_left: Some(1001), ..asked.clone() };
    let message = complaint(&asked, &ran, |_| {});
    assert!(message.contains("sees 1002.0 keys, not 1001.0") || message.starts_with("out["), "{message}");
}

#[test]
fn a_diagonal_that_is_off_by_one_or_a_scale_off_by_a_few_percent_fails() {
    let asked = coarsest().causal();
    for ran in
        [Case { align: Align::Offset(134), ..asked.clone() }, Case { scale: Some(0.125 * 1.03), ..asked.clone() }]
    {
        assert!(complaint(&asked, &ran, |_| {}).contains("error"));
    }
}

#[test]
fn a_wrong_block_is_located() {
    let case = coarsest().dense(1, 128, 64);
    let spoil = |written: &mut Written| {
        values(written, "out").chunks_mut(64).skip(128 + 64).for_each(|row| row[32..].fill(9.0))
    };
    let message = complaint(&case, &case, spoil);
    assert!(message.ends_with("12% wrong: batch 0 head 1 query 64-127 column 32-63"), "{message}");
}

#[test]
fn one_unwritten_element_outside_the_sample_fails() {
    let case = coarsest().dense(1, 3000, 600);
    let message = complaint(&case, &case, |written| values(written, "out")[1234 * 64 + 5] = f32::NAN);
    assert_eq!(message, "NaN or unwritten out; 1 wrong: batch 0 head 0 query 1234 column 5");
}

#[test]
fn a_write_between_rows_fails() {
    let cpu = attnsmith::Cpu::new();
    let mut out = Stored::unwritten(&cpu, DType::F32, &[2, 4], Strides::Gapped).unwrap();
    let past_first_row = out.view_mut().unwrap().restride(4, &[1], &[1]).unwrap().typed::<f32>().unwrap();
    attn_runtime::copy_tensor(&cpu, attnsmith::View::new(&[0.0], &[1]).unwrap(), past_first_row).unwrap();
    assert!(out.read(&cpu, "out").unwrap_err().to_string().ends_with("first at element 4"));
}
