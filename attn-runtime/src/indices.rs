//! Offsets and lengths, checked on the host.

use attn_spec::Arg;

use crate::Result;
use crate::error::ensure;
use crate::plan::Problem;

/// The contents of a call's index arrays, which have the lengths that its shape needs.
#[derive(Clone, Copy, Debug)]
pub struct Indices<'a> {
    /// Of the queries and of the keys.
    pub offsets: Option<[&'a [i32]; 2]>,
    pub kv_lens: Option<&'a [i32]>,
}

/// The rows of one sequence, counted from the start of its batch entry (or, for TND, of the tensor).
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub q_start: usize,
    pub q_len: usize,
    pub kv_start: usize,
    pub kv_len: usize,
}

impl Indices<'_> {
    /// Once this passes, every [`sequence`](Self::sequence) is inside the tensors and no two share a query.
    pub fn check(&self, problem: &Problem, args: &[Arg]) -> Result<()> {
        let shape = &problem.shape;
        if let Some([q, kv]) = self.offsets {
            check_offsets("q_offsets", q, "q", shape.q_len)?;
            check_offsets("kv_offsets", kv, "k", shape.kv_len)?;
        }
        for (batch, &len) in self.kv_lens.unwrap_or_default().iter().enumerate() {
            let keys = Self { kv_lens: None, ..*self }.sequence(problem, batch).kv_len;
            ensure!(
                usize::try_from(len).is_ok_and(|len| len <= keys),
                "kv_lens[{batch}] is {len}, but it must be 0 to {keys}, the keys that the sequence has"
            );
        }
        if shape.is_ragged() {
            let sequences = (0..shape.batch).map(|batch| self.sequence(problem, batch));
            let (q_len, kv_len) = sequences.fold((0, 0), |(q, kv), next| (next.q_len.max(q), next.kv_len.max(kv)));
            problem.require_extents(args, q_len, kv_len)?;
        }
        Ok(())
    }

    pub fn sequence(&self, problem: &Problem, batch: usize) -> Sequence {
        let rows = |offsets: &[i32]| (offsets[batch] as usize, (offsets[batch + 1] - offsets[batch]) as usize);
        let whole = [(0, problem.shape.q_len), (0, problem.shape.kv_len)];
        let [(q_start, q_len), (kv_start, keys)] = self.offsets.map_or(whole, |offsets| offsets.map(rows));
        Sequence { q_start, q_len, kv_start, kv_len: self.kv_lens.map_or(keys, |lens| lens[batch] as usize) }
    }
}

fn check_offsets(name: &str, offsets: &[i32], tensor: &str, tokens: usize) -> Result<()> {
    ensure!(offsets[0] == 0, "{name}[0] is {}, but offsets start at 0", offsets[0]);
    for (at, pair) in offsets.windows(2).enumerate() {
        let (at, before, offset) = (at + 1, pair[0], pair[1]);
        ensure!(
            offset >= before,
            "{name}[{at}] is {offset}, after {before}; offsets are running totals and can't fall"
        );
        ensure!(offset as usize <= tokens, "{name}[{at}] is {offset}, but `{tensor}` has only {tokens} tokens");
    }
    Ok(())
}
