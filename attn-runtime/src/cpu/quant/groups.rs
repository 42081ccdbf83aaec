//! Which queries of a head, and which keys, share an INT8 scale. They are the groups of the CUDA kernels.

use std::ops::Range;

use attn_spec::QkQuant;

/// The most groups in a span.
pub const MOST_GROUPS: usize = 4;

/// Rows are cut into spans from their sequence's start, and a span's rows are dealt to its groups in twos.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub span: usize,
    /// A power of two.
    count: usize,
}

impl Groups {
    pub fn of_queries(granularity: QkQuant) -> Self {
        match granularity {
            QkQuant::PerBlock => Self { span: 64, count: 1 },
            QkQuant::PerWarp => Self { span: 16, count: 1 },
            _ => Self { span: 1, count: 1 },
        }
    }

    pub fn of_keys(granularity: QkQuant) -> Self {
        Self { span: 128, count: if granularity == QkQuant::PerThread { 4 } else { 1 } }
    }

    /// Which of its span's groups a row is in.
    pub fn group(self, row: usize) -> usize {
        (row / 2) & (self.count - 1)
    }

    /// The part of `rows` that is in the span of `row`.
    pub fn span_of(self, row: usize, rows: &Range<usize>) -> Range<usize> {
        let start = row - row % self.span;
        start.max(rows.start)..rows.end.min(start + self.span)
    }
}
