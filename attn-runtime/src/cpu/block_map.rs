//! For the part of a mask that intervals can't bound: which cells of the score matrix it hides or shows entirely.
//!
//! A run fills a cell when a task first asks for it, so cells that the rest of the mask hides cost nothing, and all
//! heads and threads share the others.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use attn_spec::Arg;
use attn_spec::ir::{Expr, Node, Var};

use super::Isa;
use super::block::{Block, cut};
use super::evaluator::{Evaluator, Register};
use super::job::{Job, in_all_sequences};
use super::loops::TILE_KEYS;
use super::stage::ScoreRow;
use crate::shape::Shape;

/// The queries and the keys in the smallest cell.
const FINEST: [usize; 2] = [16, TILE_KEYS];

/// Which kinds of element a region has. Nothing has been seen in a cell that is still to fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen(u8);

impl Seen {
    const NOTHING: Self = Self(0);
    pub const HIDDEN: Self = Self(1);
    pub const VISIBLE: Self = Self(2);
    const BOTH: Self = Self(3);

    fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How cells are numbered: by head, then by sequence and query, then by key.
#[derive(Clone, Copy, Debug)]
struct Grid {
    /// 1 if all heads are alike.
    heads: usize,
    by_query: bool,
    cell: [usize; 2],
    longest: usize,
}

impl Grid {
    /// Each sequence starts a new row of cells.
    fn first_row(&self, queries_before: usize, batch: usize) -> usize {
        batch.saturating_add(if self.by_query { queries_before / self.cell[0] } else { 0 })
    }

    fn rows(&self, shape: &Shape) -> usize {
        self.first_row(in_all_sequences(shape, shape.q_len), shape.batch)
    }

    fn columns(&self) -> usize {
        self.longest.div_ceil(self.cell[1])
    }

    fn cells(&self, shape: &Shape) -> usize {
        self.heads.saturating_mul(self.rows(shape)).saturating_mul(self.columns())
    }
}

/// A mask's mapped conjuncts.
#[derive(Debug)]
pub struct Mapped {
    expr: Expr,
    pub evaluator: Evaluator,
}

impl Mapped {
    pub fn new(expr: Expr) -> Self {
        Self { evaluator: Evaluator::new(&expr), expr }
    }

    /// The cells to reserve. Their number is linear in the lengths: a map that needs more gets larger cells.
    pub fn capacity(&self, shape: &Shape) -> usize {
        let finest = self.grid(shape, shape.kv_len, None).cells(shape);
        let rows = in_all_sequences(shape, shape.q_len).saturating_add(shape.batch).saturating_mul(shape.q_heads);
        finest.min(rows.saturating_mul(16).saturating_add(in_all_sequences(shape, shape.kv_len)))
    }

    fn grid(&self, shape: &Shape, longest: usize, args: Option<&[Arg]>) -> Grid {
        let heads = if self.depends_on(Var::Head, args) { shape.q_heads } else { 1 };
        let by_query = self.depends_on(Var::QIdx, args) || self.depends_on(Var::QPos, args);
        Grid { heads, by_query, cell: FINEST, longest }
    }

    /// Whether `var` is used for more than to index axes that `args` broadcast.
    fn depends_on(&self, var: Var, args: Option<&[Arg]>) -> bool {
        let nodes = self.expr.nodes();
        nodes.iter().any(|node| {
            let is_broadcast = |axis: usize| match (node, args) {
                (&Node::Load(slot, ..), Some(args)) => args[slot].strides[axis] == 0,
                _ => false,
            };
            node.operands().enumerate().any(|(axis, id)| nodes[id] == Node::Var(var) && !is_broadcast(axis))
        })
    }
}

/// One run's map.
pub struct BlockMap<'a> {
    isa: Isa,
    job: &'a Job<'a>,
    evaluator: &'a Evaluator,
    grid: Grid,
    cells: &'a [AtomicU8],
}

impl<'a> BlockMap<'a> {
    /// An empty map in `memory`, which has the [`capacity`](Mapped::capacity).
    ///
    /// # Safety
    /// The machine must have `isa`.
    pub unsafe fn new(isa: Isa, job: &'a Job<'a>, mapped: &'a Mapped, memory: &'a mut [AtomicU8]) -> Self {
        let shape = &job.problem.shape;
        let longest = (0..shape.batch).map(|batch| job.sequence(batch).kv_len).max().unwrap_or(0);
        let mut grid = mapped.grid(shape, longest, Some(&job.call.args));
        while grid.cells(shape) > memory.len() {
            grid.cell = grid.cell.map(|len| 2 * len);
        }
        let cells = &mut memory[..grid.cells(shape)];
        cells.fill_with(|| Seen::NOTHING.0.into());
        Self { isa, job, evaluator: &mapped.evaluator, grid, cells }
    }

    /// What the cells that touch these rows and keys have.
    pub fn look(&self, block: &Block, keys: &Range<usize>, registers: &mut [Register]) -> Seen {
        let (shape, grid) = (&self.job.problem.shape, &self.grid);
        let cells = |range: &Range<usize>, len: usize| range.start / len..range.end.div_ceil(len);
        let heads = if grid.heads > 1 { block.heads() } else { 0..1 };
        let rows = if grid.by_query { cells(&block.queries(), grid.cell[0]) } else { 0..1 };
        let queries_before = self.job.rows_before(block.batch)[0];
        let mut seen = Seen::NOTHING;
        for (head, row) in heads.flat_map(|head| rows.clone().map(move |row| (head, row))) {
            let first = (head * grid.rows(shape) + grid.first_row(queries_before, block.batch) + row) * grid.columns();
            for column in cells(keys, grid.cell[1]) {
                // Threads that race to fill a cell store the same value.
                let cell = &self.cells[first + column];
                if Seen(cell.load(Ordering::Relaxed)) == Seen::NOTHING {
                    cell.store(self.survey(block, head, [row, column], registers).0, Ordering::Relaxed);
                }
                seen = seen.and(Seen(cell.load(Ordering::Relaxed)));
                if seen == Seen::BOTH {
                    return seen;
                }
            }
        }
        seen
    }

    /// Evaluates one cell of the block's sequence.
    fn survey(&self, block: &Block, head: usize, [row, column]: [usize; 2], registers: &mut [Register]) -> Seen {
        let ([height, width], sequence) = (self.grid.cell, &block.sequence);
        let queries = if self.grid.by_query { row * height..sequence.q_len.min((row + 1) * height) } else { 0..1 };
        let mut seen = Seen::NOTHING;
        for keys in cut(column * width..sequence.kv_len.min((column + 1) * width), TILE_KEYS) {
            for q_idx in queries.clone() {
                let row = ScoreRow::new(self.job, block.batch, sequence, [head, q_idx, keys.start]);
                let (unread, is_first) = (&[0.0; TILE_KEYS][..keys.len()], q_idx == queries.start);
                // SAFETY: `new` requires the instruction set.
                let flags = unsafe { self.evaluator.evaluate(self.isa, &row, unread, is_first, registers) };
                // A flag is 0 or 1, and `HIDDEN` and `VISIBLE` are one more.
                seen = seen.and(Seen(flags.iter().fold(0, |seen, flag| seen | flag.wrapping_add(1)) as u8));
                if seen == Seen::BOTH {
                    return seen;
                }
            }
        }
        seen
    }
}
