//! The backward pass: a query at a time for dQ, and then a key at a time for dK and dV.

use std::ptr::with_exposed_provenance_mut;
use std::slice::from_raw_parts_mut;

use attn_spec::ir::Value;
use attn_spec::limits::MAX_HEAD_DIM;

use super::{Group, Query, add_scaled, dot, weight};
use crate::backward::GradientCall;
use crate::cpu::Isa;
use crate::cpu::gradients::{self, Softmax};
use crate::cpu::job::{all_rows, read, write};
use crate::plan::Problem;

/// Room for each query's [`Softmax`].
pub fn bytes(problem: &Problem) -> usize {
    all_rows(&problem.shape).saturating_mul(size_of::<Softmax>())
}

/// What one weight passes back.
struct Flow {
    /// After dropout.
    weight: f32,
    /// The gradient of the final score.
    score: f32,
    /// The gradient of the dot product.
    dot: f32,
}

/// # Safety
/// The group's gradients, and the mask's, must be no other thread's to write, and the workspace have [`bytes`].
pub unsafe fn differentiate(group: &Group<'_>, gradients: &GradientCall, scratch: &mut [Value]) {
    let Group { job, batch, kv_head, sequence, cache } = group;
    let shape = &job.problem.shape;
    let first = job.first_row(*batch, *kv_head);
    let start = with_exposed_provenance_mut::<Softmax>(job.call.workspace);
    let store = |address: usize, totals: &[f32]| {
        // SAFETY: it is given the group's own rows, each with its tensor's channels.
        totals.iter().enumerate().for_each(|(at, &total)| unsafe { write(shape.dtype, address, at, total) });
    };
    // SAFETY: groups have rows of their own, and any bits are a `Softmax`.
    let rows = unsafe { from_raw_parts_mut(start.add(first), sequence.q_len * shape.group()) };
    for (query, softmax) in group.queries().zip(&mut *rows) {
        // SAFETY: the query exists.
        *softmax = unsafe { Softmax::of(Isa::Portable, job, gradients, [*batch, query.head, query.row()]) };
        if softmax.is_coarse() {
            let mut score = |key| query.score(key, query.logit(key, || query.dot(key), scratch), scratch);
            softmax.renormalise(query.keys().map(|key| weight(score(key), softmax.lse)).sum());
        }
        let totals = &mut [0.0; MAX_HEAD_DIM][..shape.qk_dim];
        for key in query.keys() {
            let Some(flow) = flow(query, key, softmax, gradients, scratch) else { continue };
            add_scaled(totals, flow.dot, cache.key(key));
            // SAFETY: this function's own conditions.
            unsafe { gradients::add_to_mask(gradients, [*batch, query.head, query.q_idx, key], &[flow.score]) };
        }
        store(query.address(&gradients.q), totals);
    }
    for key in 0..sequence.kv_len {
        let (of_key, of_value) = (&mut [0.0; MAX_HEAD_DIM][..shape.qk_dim], &mut [0.0; MAX_HEAD_DIM][..shape.v_dim]);
        for (query, softmax) in group.queries().zip(&*rows) {
            let Some(flow) = flow(query, key, softmax, gradients, scratch) else { continue };
            add_scaled(of_key, flow.dot, query.channels());
            add_scaled(of_value, flow.weight, grad_out(query, gradients));
        }
        store(cache.row(&gradients.k, key), of_key);
        store(cache.row(&gradients.v, key), of_value);
    }
}

/// Nothing for a key without weight, which may hold anything.
fn flow(query: Query<'_>, key: usize, row: &Softmax, gradients: &GradientCall, scratch: &mut [Value]) -> Option<Flow> {
    let problem = query.group.job.problem;
    let logit = query.logit(key, || query.dot(key), scratch)?;
    let weight = Some(weight(query.score(key, Some(logit), scratch), row.lse) * row.share).filter(|&w| w != 0.0)?;
    let kept = query.kept(key);
    let score = weight * (kept * dot(grad_out(query, gradients), query.group.cache.value(key)) - row.delta);
    let slope = problem.program.derivative.as_ref().map_or(1.0, |slope| query.at(slope, key, logit, scratch).float());
    Some(Flow { weight: weight * kept, score, dot: score * slope * problem.scale })
}

fn grad_out(query: Query<'_>, gradients: &GradientCall) -> impl Iterator<Item = f32> {
    let (shape, row) = (query.group.job.problem.shape, query.address(&gradients.out));
    // SAFETY: the query exists, and its row has `v_dim` channels.
    (0..shape.v_dim).map(move |at| unsafe { read(shape.dtype, row, at) })
}
