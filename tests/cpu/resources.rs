//! Threads, memory and the choice of kernel.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use attnsmith::{
    Cpu, DType, Device, ErrorKind, Gradients, Implementation, Inputs, Kernels, Options, Outputs, Plan, QkQuant, Result,
    Saved, Tensor, View, ViewMut, Workspace,
};

use crate::harness::{Case, Extras, TYPES, floats, noise};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn in_turn(threads: usize, worker: &(dyn Fn(usize) + Sync)) {
    (0..threads).for_each(worker);
}

fn at_once(threads: usize, worker: &(dyn Fn(usize) + Sync)) {
    std::thread::scope(|scope| (0..threads).for_each(|index| drop(scope.spawn(move || worker(index)))));
}

/// A plan for `[1, 4, len, 64]` tensors, which are one row repeated.
fn plan(cpu: &Cpu, options: &Options, len: usize, masked: bool) -> Result<Plan<Cpu>> {
    let x = View::new(&[0.0; 64], &[64])?.restride(0, &[1, 4, len, 64], &[0, 0, 0, 1])?;
    let mask = View::new(&[true], &[1])?.restride(0, &[len, len], &[0, 0])?;
    let inputs = masked.then_some(mask).into_iter().fold(Inputs::new(x, x, x), Inputs::mask);
    Kernels::builtin().plan(cpu, options, &inputs)
}

#[test]
fn a_run_allocates_nothing() -> Result<()> {
    let cpu = Cpu::new().with_team(3, in_turn);
    let (data, padding) = (noise(1, 2 * 900 * 64), [true; 900]);
    for q_len in [1, 200] {
        let (kv, shape) = (View::new(&data, &[1, 2, 900, 64])?, [1, 4, q_len, 64]);
        let mut out = vec![0f32; 4 * q_len * 64];
        let inputs = Inputs::new(View::new(&data[..out.len()], &shape)?, kv, kv);
        let inputs = inputs.key_padding(View::new(&padding, &[1, 900])?);
        let plan = Kernels::builtin().plan(&cpu, &Options::new().causal(true).softcap(9.0), &inputs)?;
        let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;
        let before = ALLOCATIONS.get();
        plan.run(&cpu, &inputs, Outputs::new(ViewMut::new(&mut out, &shape)?), &mut workspace)?;
        assert_eq!(ALLOCATIONS.get(), before);
    }
    Ok(())
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for (dtype, lens) in TYPES.into_iter().zip([[500, 500], [1, 5000], [400, 450]]) {
        let case = Case { dtype, causal: true, window: [Some(lens[1] / 2), None], ..Case::new([4, 2], lens, 64) };
        let qkv = case.qkv(&Extras::default());
        for cpu in Cpu::paths() {
            let expected = case.run(&cpu, &qkv, &Extras::default());
            for threads in [1, 3, 16] {
                let got = case.run(&cpu.clone().with_team(threads, at_once), &qkv, &Extras::default());
                assert!(got == expected, "{threads} threads on {}: {case:?}", cpu.name());
            }
        }
    }
}

#[test]
fn int8_results_do_not_depend_on_the_thread_count() {
    let case = Case { dtype: DType::Bf16, causal: true, ..Case::ragged([6, 3], &[[70, 390], [0, 5], [1, 700]], 32) };
    let extras = Extras { options: Options::new().qk_quant(QkQuant::PerThread), ..Extras::default() };
    let qkv = case.qkv(&extras);
    for cpu in Cpu::paths() {
        let [one, many] = [1, 16].map(|threads| case.run(&cpu.clone().with_team(threads, at_once), &qkv, &extras));
        assert!(one == many, "on {}", cpu.name());
    }
}

/// Seven blocks of one KV head add to the same gradients of keys and values.
#[test]
fn gradients_do_not_depend_on_the_thread_count() -> Result<()> {
    let (case, options) =
        (Case { dtype: DType::Bf16, ..Case::new([3, 1], [270, 300], 32) }, Options::new().causal(true));
    let qkv = case.qkv(&Extras::default());
    let inputs = Inputs::new(qkv[0].view(), qkv[1].view(), qkv[2].view());
    let gradients = |cpu: Cpu| {
        let (forward, backward) = (
            Kernels::builtin().plan(&cpu, &options, &inputs)?,
            Kernels::builtin().plan_backward(&cpu, &options, &inputs)?,
        );
        let mut workspace = Workspace::new(&cpu, forward.workspace_bytes().max(backward.workspace_bytes()))?;
        let ([mut out, ..], mut lse) = (case.qkv(&Extras::default()), Tensor::zeros(&cpu, forward.lse_shape())?);
        forward.run(&cpu, &inputs, Outputs::new(out.view_mut()).lse(lse.view_mut()), &mut workspace)?;
        let [mut q, mut k, mut v] = case.qkv(&Extras::default());
        let saved = Saved::new(out.view(), lse.view(), qkv[0].view());
        backward.run(
            &cpu,
            &inputs,
            &saved,
            Gradients::new(q.view_mut(), k.view_mut(), v.view_mut()),
            &mut workspace,
        )?;
        Result::Ok([q, k, v].each_ref().map(floats))
    };
    for cpu in Cpu::paths() {
        let expected = gradients(cpu.clone().with_team(1, in_turn))?;
        for team in [in_turn, at_once] {
            assert!(gradients(cpu.clone().with_team(16, team))? == expected, "on {}", cpu.name());
        }
    }
    Ok(())
}

#[test]
fn the_workspace_is_at_most_linear_in_length() -> Result<()> {
    let cpu = Cpu::new().with_team(4, in_turn);
    let bytes = |len, masked| plan(&cpu, &Options::new().causal(true), len, masked).map(|plan| plan.workspace_bytes());
    assert_eq!(bytes(1 << 26, false)?, bytes(1 << 16, false)?);
    assert!(bytes(1 << 26, true)? <= bytes(1 << 26, false)? + (66 << 26));
    Ok(())
}

#[test]
fn an_implementation_can_be_forced() -> Result<()> {
    for cpu in Cpu::paths() {
        let name = |implementation| {
            let plan = plan(&cpu, &Options::new().implementation(implementation), 8, false)?;
            Result::Ok(plan.kernel_name().to_owned())
        };
        assert_eq!(name(Implementation::Reference)?, "fwd_cpu_reference");
        assert!(name(Implementation::Portable)?.starts_with("fwd_cpu_portable_f32_d64"));
        match name(Implementation::Tuned) {
            Ok(tuned) => assert!(!tuned.starts_with("fwd_cpu_portable") && tuned == name(Implementation::Auto)?),
            Err(error) => assert_eq!((error.kind(), &*cpu.name()), (ErrorKind::Unsupported, "cpu (portable)")),
        }
    }
    let options = Options::new().implementation(Implementation::Reference);
    let case = Case { dtype: DType::Bf16, causal: true, probs: true, ..Case::new([4, 2], [9, 20], 24) };
    case.check_with(&Extras { options, ..Extras::default() });
    Ok(())
}
