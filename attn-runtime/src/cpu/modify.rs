//! Applies a variant's score and mask to a band, through generated code or the evaluator.

use std::ops::Range;

use attn_spec::Program;
use attn_spec::ir::{Expr, Var};

use super::Isa;
use super::block::Block;
use super::evaluator::{Evaluator, Register};
use super::job::Job;
use super::loops::SCORE_STRIDE;
use super::stage::{Compiled, ScoreRow, ScoreStage};

/// A score or a mask.
#[derive(Debug)]
pub enum Modifier {
    Compiled(Compiled),
    Score(Evaluator),
    Mask(Evaluator),
}

impl Modifier {
    /// A program's score, its derivative and its mask, from `stage` where that can serve the keys.
    pub fn all(program: &Program, stage: Option<&ScoreStage>, keys_are_listed: bool) -> [Option<Self>; 3] {
        let [score, derivative, mask] = stage.map_or([None; 3], |stage| [stage.score, stage.derivative, stage.mask]);
        let one = |expr: &Option<Expr>, compiled: Option<Compiled>, interpreted: fn(Evaluator) -> Self| {
            let expr = expr.as_ref()?;
            // Generated code counts positions up from a tile's first.
            let compiled = compiled.filter(|_| !(keys_are_listed && expr.reads(Var::KvPos)));
            Some(compiled.map_or_else(|| interpreted(Evaluator::new(expr)), Self::Compiled))
        };
        [
            one(&program.score, score, Self::Score),
            one(&program.derivative, derivative, Self::Score),
            one(&program.mask, mask, Self::Mask),
        ]
    }

    /// How many it needs, which is none if it is compiled.
    pub fn registers(&self) -> usize {
        match self {
            Self::Compiled(_) => 0,
            Self::Score(evaluator) | Self::Mask(evaluator) => evaluator.registers(),
        }
    }

    /// `listed` has the positions of a sparse tile's keys, and is empty for any other.
    ///
    /// # Safety
    /// The machine must have `isa`.
    pub unsafe fn apply(
        &self,
        isa: Isa,
        job: &Job<'_>,
        band: &Block,
        (keys, listed): (&Range<usize>, &[i32]),
        scores: &mut [f32],
        registers: &mut [Register],
    ) {
        for (index, scores) in band.rows.clone().zip(scores.chunks_mut(SCORE_STRIDE)) {
            let (head, q_idx) = band.query(index);
            let mut row = ScoreRow::new(job, band.batch, &band.sequence, [head, q_idx, keys.start]);
            row.listed = listed;
            let (scores, is_first) = (&mut scores[..keys.len()], index == band.rows.start);
            // SAFETY: this function's own conditions.
            unsafe {
                match self {
                    Self::Compiled(Compiled(function)) => function(isa, &row, scores),
                    Self::Score(evaluator) => {
                        let changed = evaluator.evaluate(isa, &row, scores, is_first, registers);
                        scores.copy_from_slice(bytemuck::cast_slice(changed));
                    }
                    Self::Mask(evaluator) => {
                        let flags = evaluator.evaluate(isa, &row, scores, is_first, registers);
                        for (score, &flag) in scores.iter_mut().zip(flags) {
                            *score = if flag != 0 { *score } else { f32::NEG_INFINITY };
                        }
                    }
                }
            }
        }
    }
}
