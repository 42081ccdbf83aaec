//! A variant as the functions of a kernel.

use std::collections::BTreeSet;

use attn_spec::Key;
use attn_spec::ir::{Expr, Node, TileRule, Var};

use super::expr::{self, Function};
use super::vector::Printer;

/// The functions, and what they need.
#[derive(Default)]
pub struct Functions {
    pub scalar: Vec<Function>,
    /// In the order in which they apply to a band.
    pub vector: Vec<Function>,
    /// Of the templates `arithmetic` and `lookup`.
    pub helpers: BTreeSet<&'static str>,
    /// Tiles of numbers, and of truth values, that are in use at once.
    pub values: usize,
    pub truths: usize,
    pub rules_read_head: bool,
}

impl Functions {
    pub fn new(key: &Key) -> Self {
        let program = key.variant.program();
        // What the kernels need besides: dropout for its hashes, and a list's keys to be hidden.
        let values = if program.dropout { 3 } else { key.storage.sparse.into() };
        let mut functions = Self { values, truths: 2, ..Self::default() };
        // The derivative reads the products, which the score is free to overwrite.
        let derivative = program.derivative.as_ref().filter(|_| key.backward);
        for (name, expr) in [("derivative_of", derivative), ("score_of", program.score.as_ref())] {
            expr.into_iter().for_each(|expr| Printer::print(&mut functions, name, expr));
        }
        program.mask.iter().for_each(|mask| functions.add_mask(mask, !key.storage.sparse));
        functions
    }

    pub fn has(&self, name: &str) -> bool {
        self.scalar.iter().chain(&self.vector).any(|function| function.name == name)
    }

    /// Intervals need a block's keys to be neighbours.
    fn add_mask(&mut self, mask: &Expr, has_intervals: bool) {
        let TileRule { possibly, always, mapped, ruled } = TileRule::new(mask);
        if !has_intervals
            || ruled.nodes() == [Node::Bool(true)]
            || !expr::is_scalar(&possibly)
            || !expr::is_scalar(&always)
        {
            return Printer::print(self, "hide", mask);
        }
        for (name, rule) in [("possibly_visible", possibly), ("always_visible", always)] {
            self.rules_read_head |= rule.reads(Var::Head);
            self.scalar.push(expr::scalar(name.to_owned(), &rule, rule.root()));
        }
        Printer::print(self, "hide_ruled", &ruled);
        mapped.iter().for_each(|mapped| Printer::print(self, "hide", mapped));
    }
}
