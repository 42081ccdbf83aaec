//! Typed wrappers: each field reaches the kernel, and a call outside the spec is refused.
//!
//! Q and K are zero and V is the identity, so a row of the output is that query's weights.

use attnsmith::{
    Cpu, E4M3, Element, ErrorKind, Gradients, Kernels, Layout, Options, Outputs, QkQuant, Result, Saved, Tensor, View,
    Workspace, f16, specs,
};

attnsmith::attention! {
    name: everything,
    dtype: f32,
    head_dim: 4,
    layout: TND,
    kv_lens: true,
    alibi: true,
    sinks: true,
    mask_mode: key_padding + additive,
    params: { gain: f32, hidden: i32, hides: bool, bonus: [[f16]] },
    score: gain * score + bonus[q_idx][kv_pos],
    mask: !hides || kv_pos != hidden,
}

attnsmith::attention! {
    name: choices,
    dtype: [f32, f16],
    head_dim: 4,
    gqa: false,
    causal: true,
    window_left: true,
    softcap: 30,
    mask_mode: [none, key_padding, boolean],
    true_hides: true,
}

attnsmith::attention! {
    name: cached,
    dtype: f32,
    head_dim: 4,
    layout: TND,
    paged: true,
    kv_dtype: e4m3,
    sparse: [false, true],
    tree_mask: [false, true],
}

attnsmith::attention! { name: absorbed, dtype: f32, head_dim: 6, v_dim: 4, latent: true }

attnsmith::attention! { name: eight_bit, dtype: f32, head_dim: 4, qk_quant: per_warp }

attnsmith::attention! { name: trained, dtype: f32, head_dim: 4, score: 3 * score, dropout: [false, true], backward: true }

macro_rules! banded {
    ($name:ident, $dtype:ty, $width:expr) => {
        attnsmith::attention! { name: $name, dtype: $dtype, head_dim: 4, mask: q_pos == kv_pos * $width }
    };
}

// The argument must keep its grouping: `kv_pos * (0 + 2)`.
banded!(every_other, f32, 0 + 2);

const ZEROS: [f32; 32] = [0.0; 32];
const IDENTITY: [f32; 16] = [1., 0., 0., 0., 0., 1., 0., 0., 0., 0., 1., 0., 0., 0., 0., 1.];

fn view<'a, T: Element>(data: &'a [T], shape: &[usize]) -> View<'a, Cpu, T> {
    View::new(&data[..shape.iter().product()], shape).unwrap()
}

fn qkv(shape: &[usize]) -> [View<'static, Cpu, f32>; 3] {
    [view(&ZEROS, shape), view(&ZEROS, shape), view(&IDENTITY, shape)]
}

#[track_caller]
fn assert_last_row(out: Result<Tensor<Cpu, f32>>, expected: [f32; 4]) {
    let out = out.unwrap().to_vec().unwrap();
    let row = &out[out.len() - 4..];
    assert!(row.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-6), "{row:?} != {expected:?}");
}

#[test]
fn every_field_reaches_the_kernel() {
    let ([q, k, v], ln2) = (qkv(&[4, 1, 4]), 2f32.ln());
    let (slopes, bias, bonus) = ([ln2], [3f32.ln(), 0.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0].map(f16::from_f32));
    let inputs = everything::Inputs {
        q,
        k,
        v,
        q_offsets: view(&[0, 4], &[2]),
        kv_offsets: view(&[0, 4], &[2]),
        kv_lens: view(&[3], &[1]),
        key_padding: view(&[true; 4], &[1, 4]),
        mask: view(&bias, &[4]),
        alibi_slopes: view(&slopes, &[1]),
        sinks: view(&[0.0], &[1]),
        gain: 2.0,
        hidden: 1,
        hides: false,
        bonus: view(&bonus, &[1, 4]),
    };
    // The last query is at key 2. A step of distance halves a weight, and the gain squares that.
    let terms = [3.0 / 16.0, 1f32.exp() / 4.0, 1.0, 0.0];
    let check = |inputs: everything::Inputs<'_, Cpu>, hidden: usize| {
        let terms: [f32; 4] = std::array::from_fn(|key| if key == hidden { 0.0 } else { terms[key] });
        let with_sink = 1.0 + terms.iter().sum::<f32>();
        assert_last_row(
            everything::forward(&Cpu::new(), &everything::options(), &inputs),
            terms.map(|t| t / with_sink),
        );
    };
    check(inputs.clone(), 3);
    check(everything::Inputs { hides: true, ..inputs }, 1);
    check(everything::Inputs { key_padding: view(&[false, true, true, true], &[1, 4]), ..inputs }, 0);
}

fn plain_choices() -> choices::Inputs<'static, Cpu, f32> {
    let [q, k, v] = qkv(&[1, 1, 4, 4]);
    choices::Inputs { q, k, v, key_padding: None, mask: None }
}

#[test]
fn optional_tensors_and_run_time_values_choose_among_a_specs_kernels() {
    let run = |keys: usize, inputs| choices::forward(&Cpu::new(), &choices::options().window_left(keys), &inputs);
    assert_last_row(run(1, plain_choices()), [0.0, 0.0, 0.5, 0.5]);
    let hides = view(&[true, false, true, false], &[1, 4]);
    assert_last_row(run(3, choices::Inputs { key_padding: Some(hides), ..plain_choices() }), [0.0, 0.5, 0.0, 0.5]);
    assert_last_row(run(1, choices::Inputs { mask: Some(hides), ..plain_choices() }), [0.0, 0.0, 0.0, 1.0]);
}

#[test]
fn a_call_outside_the_spec_is_refused_with_the_line_to_change() {
    let (good, plain, flags) = (choices::options().window_left(1), plain_choices(), Some(view(&[true; 4], &[1, 4])));
    let [q, k, v] = qkv(&[1, 1, 4, 2]);
    for (options, inputs, message) in [
        (Options::new(), plain.clone(), "start from `choices::options()`"),
        (good.clone().layout(Layout::Bsnd), plain.clone(), "fixes the layout (BNSD)"),
        (good.clone().causal(false), plain.clone(), "give the spec `causal = [false, true]`"),
        (choices::options(), plain.clone(), "pass `choices::options().window_left(..)`"),
        (good.clone().window_right(2), plain.clone(), "the spec `choices` has none"),
        (good.clone().softcap(20.0), plain.clone(), "fixes `softcap` at 30.0"),
        (good.clone().return_probs(true), plain.clone(), "for `return_probs`, make a `Plan`"),
        (good.clone(), choices::Inputs { q, k, v, ..plain }, "head dims (2, 2)"),
        (good.clone(), choices::Inputs { q: view(&ZEROS, &[1, 2, 4, 4]), ..plain }, "change its `gqa`"),
        (good, choices::Inputs { key_padding: flags, mask: flags, ..plain }, "masks are `key_padding+boolean`"),
    ] {
        let error = choices::forward(&Cpu::new(), &options, &inputs).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(message), "{message}: {error}");
    }
}

#[test]
fn pages_scales_lists_and_trees_reach_the_kernel() {
    let (keys, values) = ([E4M3::default(); 16], IDENTITY.map(E4M3::from_f32));
    let inputs = cached::Inputs {
        q: view(&ZEROS, &[2, 1, 4]),
        k: view(&keys, &[2, 2, 1, 4]),
        v: view(&values, &[2, 2, 1, 4]),
        q_offsets: view(&[0, 2], &[2]),
        kv_scales: Some([view(&[1.0], &[1]), view(&[6.0], &[1])]),
        kv_lens: view(&[3], &[1]),
        page_table: view(&[1, 0], &[1, 2]),
        indices: None,
        tree_mask: None,
    };
    let run = |inputs| cached::forward(&Cpu::new(), &cached::options(), &inputs);
    // The keys are in slots 2, 3 and 0.
    assert_last_row(run(inputs.clone()), [2.0, 0.0, 2.0, 2.0]);
    assert_last_row(
        run(cached::Inputs { indices: Some(view(&[0, -1, -1, 1], &[2, 2])), ..inputs }),
        [0.0, 0.0, 0.0, 6.0],
    );
    let siblings = Some(view(&[true, false, false, true], &[1, 2, 2]));
    assert_last_row(run(cached::Inputs { tree_mask: siblings, kv_scales: None, ..inputs }), [0.5, 0.0, 0.5, 0.0]);
}

#[test]
fn a_latent_cache_is_one_tensor_or_two() {
    let q = view(&[0.0, 0.0, 0.0, 0.0, 0.0, 1.0], &[1, 1, 1, 6]);
    let options = absorbed::options().scale(3f32.ln());
    let run = |k, k_rotary| absorbed::forward(&Cpu::new(), &options, &absorbed::Inputs { q, k, k_rotary });
    let joined = view(&[1., 0., 0., 0., 9., 0., 0., 1., 0., 0., 9., 1.], &[1, 1, 2, 6]);
    assert_last_row(run(joined, None), [0.25, 0.75, 0.0, 0.0]);
    let rotary = view(&[9.0, 0.0, 9.0, 1.0], &[1, 1, 2, 2]);
    assert_last_row(run(view(&IDENTITY, &[1, 1, 2, 4]), Some(rotary)), [0.25, 0.75, 0.0, 0.0]);
}

#[test]
fn a_spec_fixes_its_arithmetic() {
    let [q, k, v] = qkv(&[1, 1, 4, 4]);
    let plan = |options: Options| eight_bit::Plan::new(&Cpu::new(), &options, &eight_bit::Inputs { q, k, v });
    assert!(plan(eight_bit::options()).unwrap().explain().contains("int8_per_warp"));
    for other in [None, Some(QkQuant::PerBlock)] {
        let error = plan(Options::new().qk_quant(other)).unwrap_err();
        assert!(error.to_string().contains("the spec `eight_bit` doesn't list this `qk_quant`"), "{error}");
    }
    let error = choices::forward(&Cpu::new(), &choices::options().window_left(1).dropout(0.5), &plain_choices());
    assert!(error.unwrap_err().to_string().contains("give the spec `dropout = [false, true]`"));
}

#[test]
fn a_spec_for_training_has_dropout_and_the_gradient_of_its_score() {
    let (cpu, identity) = (Cpu::new(), view(&IDENTITY, &[1, 1, 4, 4]));
    let inputs = trained::Inputs { q: view(&ZEROS, &[1, 1, 1, 4]), k: identity, v: identity, rng: None };
    let seeded = trained::Inputs { rng: Some(view(&[1, 0], &[2])), ..inputs };
    assert_last_row(trained::forward(&cpu, &trained::options().dropout(1.0), &seeded), [0.0; 4]);

    let (plan, lse) = (trained::plan_backward(&cpu, &trained::options().scale(1.0), &inputs).unwrap(), [4f32.ln()]);
    let saved = Saved::new(view(&[0.25; 4], &[1, 1, 1, 4]), view(&lse, &[1, 1, 1]), view(&IDENTITY, &[1, 1, 1, 4]));
    let [mut q, mut k, mut v] = [1, 4, 4].map(|rows| Tensor::zeros(&cpu, &[1, 1, rows, 4]).unwrap());
    let (gradients, bytes) = (Gradients::new(q.view_mut(), k.view_mut(), v.view_mut()), plan.workspace_bytes());
    plan.run(&cpu, &inputs.untyped(), &saved, gradients, &mut Workspace::new(&cpu, bytes).unwrap()).unwrap();
    // The loss is the first of four equal weights, and the score has slope 3.
    assert_last_row(Ok(q), [3.0, -1.0, -1.0, -1.0].map(|share| 3.0 * share / 16.0));
}

#[test]
fn a_variant_from_another_macro_joins_the_key_table() {
    let ([_, k, v], cpu) = (qkv(&[1, 1, 4, 4]), Cpu::new());
    let inputs = every_other::Inputs { q: view(&ZEROS, &[1, 1, 3, 4]), k, v }.untyped();
    let rows = |kernels: &Kernels| kernels.table().rows().count();
    let kernels = Kernels::builtin().with(every_other::KERNELS).with(every_other::KERNELS);
    assert_eq!(rows(&kernels), rows(&Kernels::builtin()) + 1);

    let plan = kernels.plan(&cpu, &every_other::options().align(attnsmith::Align::TopLeft), &inputs).unwrap();
    let mut out = Tensor::zeros(&cpu, plan.out_shape()).unwrap();
    let mut workspace = Workspace::new(&cpu, plan.workspace_bytes()).unwrap();
    plan.run(&cpu, &inputs, Outputs::new(out.view_mut()), &mut workspace).unwrap();
    assert_last_row(Ok(out), [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn a_shipped_spec_has_a_wrapper() {
    let values: Vec<f32> = [1.0, 3.0].into_iter().flat_map(|value| [value; 64]).collect();
    let (zeros, shape) = (view(&[0.0; 128], &[1, 2, 1, 64]), [1, 2, 1, 64]);
    let inputs =
        specs::llama::Inputs { q: zeros, k: zeros, v: view(&values, &shape), kv_lens: None, key_padding: None };
    let out = specs::llama::forward(&Cpu::new(), &specs::llama::options(), &inputs).unwrap().to_vec().unwrap();
    assert_eq!([out[0], out[64]], [1.0, 2.0]);
}
