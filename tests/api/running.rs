use attnsmith::steps::{Append, Destination, Restore};
use attnsmith::{
    Cpu, E4M3, Inputs, Kernels, Layout, Options, Outputs, Plan, Result, Tensor, View, ViewMut, Workspace, f16,
};

use crate::{Qkv, assert_invalid, list, plan, zeros};

const UNTOUCHED: f32 = 7.0;

fn run(plan: &Plan<Cpu>, inputs: &Inputs<'_, Cpu>, outputs: Outputs<'_, Cpu>) -> Result<()> {
    plan.run(&Cpu::new(), inputs, outputs, &mut Workspace::new(&Cpu::new(), plan.workspace_bytes())?)
}

#[track_caller]
fn assert_refused_before_writing(plan: &Plan<Cpu>, inputs: &Inputs<'_, Cpu>, words: &[&str]) {
    let mut out = vec![UNTOUCHED; plan.out_shape().iter().product()];
    assert_invalid(run(plan, inputs, Outputs::new(ViewMut::new(&mut out, plan.out_shape()).unwrap())), words);
    assert!(out.iter().all(|&value| value == UNTOUCHED));
}

#[test]
fn a_plan_runs_any_inputs_of_its_shapes_into_the_callers_buffer() {
    let qkv = Qkv::new(&[1, 1, 1, 2], &[1, 1, 2, 2], &[1, 1, 2, 2]);
    let plan = plan(&Options::new(), &qkv.inputs()).unwrap();
    let interleaved = View::new(&[9.0, 9.0, 1.0, 10.0, 9.0, 9.0, 3.0, 30.0f32], &[8]).unwrap();
    let [k, v] = [0, 2].map(|offset| interleaved.restride(offset, &[1, 1, 2, 2], &[0, 0, 4, 1]).unwrap());
    let mut buffer = [UNTOUCHED; 4];
    let out = ViewMut::new(&mut buffer, &[4]).unwrap().restride(1, &[1, 1, 1, 2], &[0, 0, 0, 1]).unwrap();
    run(&plan, &Inputs::new(qkv.0[0].view(), k, v), Outputs::new(out)).unwrap();
    assert_eq!(buffer, [UNTOUCHED, 2.0, 20.0, UNTOUCHED]);
}

#[test]
fn inputs_must_be_those_planned_for() {
    let qkv = Qkv::bnsd();
    let plain = plan(&Options::new(), &qkv.inputs()).unwrap();
    let longer = Qkv::new(&[2, 4, 3, 8], &[2, 2, 6, 8], &[2, 2, 6, 8]);
    assert_refused_before_writing(&plain, &longer.inputs(), &["kv_len: 5", "kv_len: 6", "plan again"]);
    assert_refused_before_writing(&plain, &qkv.inputs().sinks(zeros(&[4]).view()), &["sinks", "plan again"]);

    let masked = plan(&Options::new(), &qkv.inputs().mask(zeros::<bool>(&[3, 5]).view())).unwrap();
    assert_refused_before_writing(&masked, &qkv.inputs(), &["mask_bool"]);
    assert_refused_before_writing(&masked, &qkv.inputs().mask(zeros::<f32>(&[3, 5]).view()), &["mask_f32"]);
    assert_refused_before_writing(&masked, &qkv.inputs().mask(zeros::<bool>(&[3, 2]).view()), &["kv_len is 5"]);
}

#[test]
fn outputs_must_be_those_planned_for() {
    let qkv = Qkv::bnsd();
    let [plain, with_probs] = [false, true].map(|on| plan(&Options::new().return_probs(on), &qkv.inputs()).unwrap());
    let (inputs, mut out) = (qkv.inputs(), zeros::<f32>(&[2, 4, 3, 8]));
    let with_mass = plan(&Options::new().key_mass(2), &inputs).unwrap();
    let refused = |plan, outputs: Outputs<'_, Cpu>, words| assert_invalid(run(plan, &inputs, outputs), words);
    refused(&plain, Outputs::new(zeros::<f32>(&[2, 3, 4, 8]).view_mut()), &["`out`", "[2, 4, 3, 8]"]);
    refused(&plain, Outputs::new(zeros::<f16>(&[2, 4, 3, 8]).view_mut()), &["`out` is f16"]);
    refused(&plain, Outputs::new(zeros::<f32>(&[2, 4, 8, 3]).view_mut().transpose(2, 3).unwrap()), &["stride 1"]);
    refused(&plain, Outputs::new(out.view_mut()).lse(zeros(&[2, 4]).view_mut()), &["`lse`", "[2, 4, 3]"]);
    refused(&plain, Outputs::new(out.view_mut()).probs(zeros(&[2, 4, 3, 5]).view_mut()), &["`return_probs`"]);
    refused(&with_probs, Outputs::new(out.view_mut()), &["need `probs`"]);
    refused(&with_mass, Outputs::new(out.view_mut()), &["need `key_mass`"]);
    refused(&with_mass, Outputs::new(out.view_mut()).key_mass(zeros(&[2, 4, 5]).view_mut()), &["[2, 2, 5]"]);
    refused(&plain, Outputs::new(out.view_mut()).key_mass(zeros(&[2, 2, 5]).view_mut()), &["plan with `key_mass`"]);
}

#[test]
fn a_bad_index_is_named_by_the_check_and_by_a_cpu_run() {
    let qkv = Qkv::tnd();
    let refused = |q: &[i32], kv: &[i32], lens: &[i32], words| {
        let [q, kv, lens] = [q, kv, lens].map(list);
        let inputs = qkv.inputs().offsets(q.view(), kv.view()).kv_lens(lens.view());
        let plan = plan(&Options::new().layout(Layout::Tnd), &inputs).unwrap();
        assert_invalid(plan.check_indices(&Cpu::new(), &inputs), words);
        assert_refused_before_writing(&plan, &inputs, words);
    };
    refused(&[1, 2, 6], &[0, 4, 9], &[4, 5], &["q_offsets[0] is 1"]);
    refused(&[0, 4, 3], &[0, 4, 9], &[4, 5], &["q_offsets[2] is 3"]);
    refused(&[0, 2, 6], &[0, i32::MIN, 9], &[4, 5], &["kv_offsets[1]"]);
    refused(&[0, 2, 6], &[0, 4, 10], &[4, 5], &["kv_offsets[2] is 10", "9 tokens"]);
    refused(&[0, 2, 6], &[0, 4, 9], &[5, 4], &["kv_lens[0] is 5"]);
    refused(&[0, 2, 6], &[0, 4, 9], &[4, -1], &["kv_lens[1] is -1"]);
}

#[test]
fn a_ragged_batchs_mask_must_cover_its_longest_sequence() {
    let (qkv, q, kv, mask) = (Qkv::tnd(), list(&[0, 2, 6]), list(&[0, 4, 9]), zeros::<bool>(&[4, 4]));
    let inputs = qkv.inputs().offsets(q.view(), kv.view()).mask(mask.view());
    let plan = plan(&Options::new().layout(Layout::Tnd), &inputs).unwrap();
    assert_refused_before_writing(&plan, &inputs, &["`mask`", "kv_len is 5"]);
}

#[test]
fn a_bad_scale_is_named_by_the_check_by_a_cpu_run_and_by_the_steps() {
    let (q, mut k, mut v) = (zeros::<f32>(&[1, 2, 2, 8]), zeros::<E4M3>(&[1, 2, 2, 8]), zeros::<E4M3>(&[1, 2, 2, 8]));
    let (steps, slots) = (Kernels::builtin().steps(&Cpu::new()).unwrap(), list(&[0]));
    let (new, mut restored) =
        (Tensor::from_slice(&Cpu::new(), &[1f32; 16], &[1, 2, 8]).unwrap(), zeros::<f32>(&[2, 2, 8]));
    for bad in [f32::NAN, f32::INFINITY] {
        // The gap between the two is no scale.
        let values = [1.0, f32::NAN, bad];
        let all = View::new(&values, &[3]).unwrap();
        let (good, scales) = (all.restride(0, &[1], &[1]).unwrap(), all.restride(0, &[2], &[2]).unwrap());
        let words = ["scale[1] is", "finite"];

        let inputs = Inputs::new(q.view().untyped(), k.view().untyped(), v.view().untyped()).kv_scales(good, scales);
        let plan = plan(&Options::new(), &inputs).unwrap();
        assert_invalid(plan.check_indices(&Cpu::new(), &inputs), &words);
        assert_refused_before_writing(&plan, &inputs, &words);
        drop(inputs);
        let to = Destination::new(k.view_mut(), v.view_mut(), slots.view()).scales(good, scales);
        assert_invalid(steps.run(Append::new(new.view(), new.view(), to)), &words);
        assert_eq!(k.to_bytes().unwrap(), [0; 32]);
        assert_invalid(steps.run(Restore::new(k.view(), restored.view_mut()).scale(scales)), &words);
    }
}

#[test]
fn any_finite_scale_can_be_read_with_but_0_can_not_be_written_with() {
    let q = zeros::<f32>(&[1, 1, 1, 8]);
    let (mut k, mut v) = (zeros::<E4M3>(&[1, 1, 1, 8]), zeros::<E4M3>(&[1, 1, 1, 8]));
    let (steps, slots) = (Kernels::builtin().steps(&Cpu::new()).unwrap(), list(&[0]));
    let new = Tensor::from_slice(&Cpu::new(), &[3f32; 8], &[1, 1, 8]).unwrap();
    let [zero, negative] = [&[0f32], &[-2.0]].map(|scale| View::new(scale, &[1]).unwrap());
    let to = Destination::new(k.view_mut(), v.view_mut(), slots.view()).scales(negative, zero);
    assert_invalid(steps.run(Append::new(new.view(), new.view(), to)), &["v_scale[0] is 0", "divided"]);
    let to = Destination::new(k.view_mut(), v.view_mut(), slots.view()).scales(negative, negative);
    steps.run(Append::new(new.view(), new.view(), to)).unwrap();

    for (scale, expected) in [(negative, 3.0), (zero, 0.0)] {
        let inputs = Inputs::new(q.view().untyped(), k.view().untyped(), v.view().untyped()).kv_scales(scale, scale);
        let (plan, mut out) = (plan(&Options::new(), &inputs).unwrap(), [UNTOUCHED; 8]);
        run(&plan, &inputs, Outputs::new(ViewMut::new(&mut out, plan.out_shape()).unwrap())).unwrap();
        assert_eq!(out, [expected; 8]);
    }
}
