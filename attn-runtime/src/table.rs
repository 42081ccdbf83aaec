//! The key table: what was generated, and how a call finds it.

use attn_spec::Key;
use attn_spec::cuda::Embedded;

use crate::{Error, ErrorKind, cpu};

/// The kernels generated for one key.
#[derive(Debug)]
pub struct Row {
    /// The specs that ask for it.
    pub specs: &'static [&'static str],
    /// Builds the key.
    pub key: fn() -> Key,
    /// The variant's score and mask, compiled for each instruction set.
    pub cpu: &'static cpu::ScoreStage,
    /// Empty without the `cuda` feature.
    pub cuda: &'static [Embedded],
}

/// A key that a spec asks for and that a Cargo feature leaves out.
#[derive(Debug)]
pub struct Absent {
    /// Builds the key.
    pub key: fn() -> Key,
    /// The feature that would generate it.
    pub feature: &'static str,
}

/// The kernels generated from one or more specs.
#[derive(Clone, Copy, Debug)]
pub struct KernelSet {
    #[doc(hidden)]
    pub rows: &'static [Row],
    #[doc(hidden)]
    pub absent: &'static [Absent],
}

/// Rows by key.
#[derive(Clone, Debug)]
pub struct Table {
    /// The CPU's matrix loops, which every variant shares.
    pub cpu_loops: &'static cpu::Loops,
    rows: Vec<(Key, &'static Row)>,
    absent: Vec<&'static Absent>,
}

impl Table {
    /// A table without rows.
    pub fn new(cpu_loops: &'static cpu::Loops) -> Self {
        Self { cpu_loops, rows: Vec::new(), absent: Vec::new() }
    }

    /// Adds rows. Kernels follow from their key alone, so a key that is already there is not a conflict.
    pub fn with(mut self, set: KernelSet) -> Self {
        for row in set.rows {
            let key = (row.key)();
            if self.rows.iter().all(|(known, _)| *known != key) {
                self.rows.push((key, row));
            }
        }
        self.absent.extend(set.absent);
        self
    }

    /// Every row, in the order in which it was added.
    pub fn rows(&self) -> impl Iterator<Item = (&Key, &'static Row)> {
        self.rows.iter().map(|(key, row)| (key, *row))
    }

    /// The row that serves `call` with the fewest spare channels.
    pub fn find(&self, call: &Key) -> Option<(&Key, &'static Row)> {
        self.rows().filter(|(key, _)| key.covers(call)).min_by_key(|(key, _)| key.qk_dim + key.v_dim)
    }

    /// The error for a key that [`find`](Self::find) doesn't find.
    pub fn miss(&self, call: &Key) -> Error {
        Error::new(ErrorKind::NoKernel, format!("no kernel for `{call}`"))
    }
}
