//! Applies a variant's score and mask to a band, through generated code or the evaluator.

use std::ops::Range;

use attn_spec::Program;
use attn_spec::ir::Expr;

use super::Isa;
use super::evaluator::{Evaluator, Register};
use super::job::Job;
use super::loops::SCORE_STRIDE;
use super::schedule::Block;
use super::stage::{Compiled, ScoreRow, ScoreStage};

/// A score or a mask.
#[derive(Debug)]
pub enum Modifier {
    Compiled(Compiled),
    Score(Evaluator),
    Mask(Evaluator),
}

impl Modifier {
    /// A program's score and its mask, from `stage` if there is one.
    pub fn both(program: &Program, stage: Option<&ScoreStage>) -> [Option<Self>; 2] {
        let evaluator = |expr: &Option<Expr>| expr.as_ref().map(Evaluator::new);
        match stage {
            Some(stage) => [stage.score, stage.mask].map(|function| function.map(Self::Compiled)),
            None => [evaluator(&program.score).map(Self::Score), evaluator(&program.mask).map(Self::Mask)],
        }
    }

    /// How many it needs, which is none if it is compiled.
    pub fn registers(&self) -> usize {
        match self {
            Self::Compiled(_) => 0,
            Self::Score(evaluator) | Self::Mask(evaluator) => evaluator.registers(),
        }
    }

    /// # Safety
    /// The machine must have `isa`.
    pub unsafe fn apply(
        &self,
        isa: Isa,
        job: &Job<'_>,
        band: &Block,
        keys: &Range<usize>,
        scores: &mut [f32],
        registers: &mut [Register],
    ) {
        for (index, scores) in band.rows.clone().zip(scores.chunks_mut(SCORE_STRIDE)) {
            let (head, q_idx) = band.query(index);
            let row = ScoreRow::new(job, band.batch, &band.sequence, [head, q_idx, keys.start]);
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
