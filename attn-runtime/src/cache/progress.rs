//! A sequence's length, and the positions that compression leaves behind.

use attn_spec::limits::MAX_LEN;

use crate::Result;
use crate::error::ensure;
use crate::steps::Compression;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Keys in the cache.
    pub len: usize,
    /// Keys that compression dropped.
    dropped: usize,
    /// Keys before this one are from different positions in each head.
    scattered: usize,
}

impl Progress {
    /// Of the next token.
    pub fn position(self) -> usize {
        self.len + self.dropped
    }

    pub fn extended(self, tokens: usize) -> Result<Self> {
        ensure!(
            tokens <= MAX_LEN - self.position(),
            "a sequence can have at most {MAX_LEN} tokens, and can't take {tokens} more"
        );
        Ok(Self { len: self.len + tokens, ..self })
    }

    pub fn truncated(self, len: usize) -> Result<Self> {
        ensure!(len <= self.len, "`len` is {len}, but the sequence has only {} keys", self.len);
        ensure!(
            len == 0 || len >= self.scattered,
            "`len` is {len}, but the sequence's first {} keys are compressed; keep all of them or none",
            self.scattered
        );
        Ok(if len == 0 { Self::default() } else { Self { len, ..self } })
    }

    pub fn compressed(self, Compression { keep, recent, .. }: Compression) -> Self {
        match self.len.checked_sub(keep) {
            None | Some(0) => self,
            Some(dropped) => {
                let scattered = (keep - recent).max(self.scattered.saturating_sub(dropped));
                Self { len: keep, dropped: self.dropped + dropped, scattered }
            }
        }
    }
}
