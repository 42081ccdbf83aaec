//! Gradients and dropout.

use attnsmith::{
    BackwardPlan, Cpu, ErrorKind, Gradients, Inputs, Kernels, Options, QkQuant, Result, Saved, Tensor, Workspace,
};

use crate::{Qkv, assert_invalid, assert_unsupported, plan, zeros};

fn plan_backward(options: &Options, inputs: &Inputs<'_, Cpu>) -> Result<BackwardPlan<Cpu>> {
    Kernels::builtin().plan_backward(&Cpu::new(), options, inputs)
}

#[test]
fn dropout_needs_a_probability_and_a_state() {
    let (qkv, rng) = (Qkv::bnsd(), zeros(&[2]));
    for probability in [-0.1, 1.5, f32::NAN] {
        assert_invalid(
            plan(&Options::new().dropout(probability), &qkv.inputs().rng(rng.view())),
            &["`dropout`", "0 to 1"],
        );
    }
    let options = Options::new().dropout(0.1);
    assert_invalid(plan(&options, &qkv.inputs()), &["needs `rng`"]);
    assert_invalid(plan(&options, &qkv.inputs().rng(zeros(&[1]).view())), &["`rng`", "[2]"]);
}

#[test]
fn a_call_with_no_backward_pass_is_refused_when_it_is_planned() {
    let (qkv, plain) = (Qkv::bnsd(), Options::new());
    let refused = |options: &Options, inputs: Inputs<'_, Cpu>, word| {
        assert_unsupported(plan_backward(options, &inputs), &["backward", word])
    };
    let (pages, table, lens) = (Qkv::new(&[2, 4, 3, 8], &[6, 4, 2, 8], &[6, 4, 2, 8]), zeros(&[2, 3]), zeros(&[2]));
    refused(&plain, pages.inputs().page_table(table.view()).kv_lens(lens.view()), "`paged`");
    refused(&plain, qkv.inputs().indices(zeros(&[2, 3, 2]).view()), "`sparse`");
    refused(&plain, Inputs::latent(qkv.0[0].view(), qkv.0[1].view(), 4), "`latent`");
    refused(&Options::new().qk_quant(QkQuant::PerBlock), qkv.inputs(), "`qk_quant`");
    refused(&Options::new().return_probs(true), qkv.inputs(), "`return_probs`");
    let (asking, flags) = (Options::new().mask_gradient(true), zeros::<bool>(&[3, 5]));
    assert_invalid(plan_backward(&asking, &qkv.inputs().mask(flags.view())), &["no additive `mask`"]);
}

#[test]
fn a_mask_without_axes_has_a_gradient() -> Result<()> {
    let (cpu, bias, shape) = (Cpu::new(), zeros::<f32>(&[]), [1, 1, 3, 1]);
    let (q, kv) = (zeros::<f32>(&shape), zeros::<f32>(&[1; 4]));
    let inputs = Inputs::new(q.view(), kv.view(), kv.view()).mask(bias.view());
    // With one key each LSE is its score, so the mask gets the sum of their gradients.
    let (lse, grad_lse) = (zeros(&shape[..3]), Tensor::from_slice(&cpu, &[1.0, 2.0, 4.0], &shape[..3])?);
    let saved = Saved::new(q.view(), lse.view(), q.view()).grad_lse(grad_lse.view());
    let [mut q, mut k, mut v, mut mask] = [&shape[..], &[1; 4], &[1; 4], &[]].map(zeros::<f32>);
    let gradients = Gradients::new(q.view_mut(), k.view_mut(), v.view_mut()).mask(mask.view_mut());
    let plan = plan_backward(&Options::new().mask_gradient(true), &inputs)?;
    plan.run(&cpu, &inputs, &saved, gradients, &mut Workspace::new(&cpu, plan.workspace_bytes())?)?;
    assert!((mask.to_vec()?[0] - 7.0).abs() < 1e-5);
    Ok(())
}

#[test]
fn a_refused_run_writes_no_gradient() {
    const OUT: &[usize] = &[2, 4, 3, 8];
    const KV: &[usize] = &[2, 2, 5, 8];
    let (cpu, qkv, bias) = (Cpu::new(), Qkv::bnsd(), zeros::<f32>(&[3, 5]));
    let (inputs, out, lse) = (qkv.inputs().mask(bias.view()), zeros::<f32>(OUT), zeros(&[2, 4, 3]));
    let sevens = |shape: &[usize]| Tensor::from_slice(&cpu, &vec![7f32; shape.iter().product()], shape).unwrap();
    let refusal = |asks: bool, saved: &Saved<'_, Cpu>, v_shape, extra: &str| {
        let plan = plan_backward(&Options::new().mask_gradient(asks), &inputs).unwrap();
        let [mut q, mut k, mut v, mut sinks, mut mask] = [OUT, KV, v_shape, &[4], &[5, 3]].map(sevens);
        let gradients = Gradients::new(q.view_mut(), k.view_mut(), v.view_mut());
        let gradients = match extra {
            "sinks" => gradients.sinks(sinks.view_mut()),
            "mask" => gradients.mask(mask.view_mut().transpose(0, 1).unwrap()),
            _ => gradients,
        };
        let workspace = &mut Workspace::new(&cpu, plan.workspace_bytes()).unwrap();
        let error = plan.run(&cpu, &inputs, saved, gradients, workspace).unwrap_err();
        assert!([q, k, v, sinks, mask].iter().flat_map(|it| it.to_vec().unwrap()).all(|value| value == 7.0));
        assert_eq!(error.kind(), ErrorKind::Invalid);
        error.to_string()
    };
    let saved = Saved::new(out.view(), lse.view(), out.view());
    for (message, words) in [
        (refusal(false, &saved, OUT, ""), "`grad_v`"),
        (refusal(false, &Saved::new(out.view(), lse.view(), qkv.0[1].view()), KV, ""), "`grad_out`"),
        (refusal(false, &Saved::new(out.view(), out.view(), out.view()), KV, ""), "`lse`"),
        (refusal(false, &saved.clone().grad_lse(out.view()), KV, ""), "`grad_lse`"),
        (refusal(false, &saved, KV, "sinks"), "the call has none"),
        (refusal(false, &saved, KV, "mask"), "plan with `mask_gradient`"),
        (refusal(true, &saved, KV, ""), "the gradients need `mask`"),
        (refusal(true, &saved, KV, "mask"), "`grad_mask`"),
    ] {
        assert!(message.contains(words), "expected {words} in: {message}");
    }
}
