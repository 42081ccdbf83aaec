//! What the safe API accepts and refuses.

mod caches;
mod packing;
mod planning;
mod running;
mod training;
mod views;

use std::fmt::Debug;

use attnsmith::{Cpu, Element, ErrorKind, Inputs, Kernels, Options, Plan, Result, Tensor};

#[track_caller]
fn assert_invalid(result: Result<impl Debug>, words: &[&str]) {
    assert_refused(ErrorKind::Invalid, result, words);
}

#[track_caller]
fn assert_unsupported(result: Result<impl Debug>, words: &[&str]) {
    assert_refused(ErrorKind::Unsupported, result, words);
}

#[track_caller]
fn assert_refused(kind: ErrorKind, result: Result<impl Debug>, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "expected {words:?} in: {error}");
}

fn zeros<T: Element>(shape: &[usize]) -> Tensor<Cpu, T> {
    Tensor::zeros(&Cpu::new(), shape).unwrap()
}

fn list(values: &[i32]) -> Tensor<Cpu, i32> {
    Tensor::from_slice(&Cpu::new(), values, &[values.len()]).unwrap()
}

fn plan(options: &Options, inputs: &Inputs<'_, Cpu>) -> Result<Plan<Cpu>> {
    Kernels::builtin().plan(&Cpu::new(), options, inputs)
}

/// Q, K and V, all zeros.
struct Qkv([Tensor<Cpu, f32>; 3]);

impl Qkv {
    fn new(q: &[usize], k: &[usize], v: &[usize]) -> Self {
        Self([q, k, v].map(zeros))
    }

    /// A batch of 2, with 4 heads on 2, 3 queries, 5 keys and 8 channels.
    fn bnsd() -> Self {
        Self::new(&[2, 4, 3, 8], &[2, 2, 5, 8], &[2, 2, 5, 8])
    }

    /// 6 queries and 9 keys.
    fn tnd() -> Self {
        Self::new(&[6, 1, 8], &[9, 1, 8], &[9, 1, 8])
    }

    fn inputs(&self) -> Inputs<'_, Cpu> {
        Inputs::new(self.0[0].view(), self.0[1].view(), self.0[2].view())
    }
}
