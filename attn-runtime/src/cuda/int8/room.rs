//! Where the quantised K and V lie in the workspace, and how the passes share the work.

use attn_spec::cuda::int8::{Format, Quantised};

use crate::Result;
use crate::error::fail;
use crate::shape::Shape;

const ALIGNMENT: usize = 128;
/// Thread blocks of a pass for each multiprocessor, if the batch and the heads don't make that many.
const SHARE: usize = 4;
/// Every part reads what the others found, so more would cost more than they gain.
const MOST_PARTS: usize = 64;
/// One of a batch's sequences may have nearly all of its keys.
const FEWEST_UNEVEN_PARTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// With offsets from the first aligned address after `start`.
    layout: Quantised,
    start: usize,
    pub end: usize,
    /// Thread blocks and threads of either pass.
    pub grid: [u32; 2],
}

impl Room {
    /// It takes the workspace from `start` on.
    pub fn new(shape: &Shape, format: Format, multiprocessors: u32, start: usize) -> Result<Self> {
        let (keys, heads) = (format.keys as usize, shape.batch * shape.kv_heads);
        // A tile that sees nothing still loads its sequence's first block.
        let longest = shape.kv_len.div_ceil(keys).max(1);
        // Between offsets, each sequence can begin one block that it doesn't fill.
        let (of_sequence, of_head) = if shape.is_ragged() && shape.paging.is_none() {
            (0, shape.kv_len / keys + shape.batch)
        } else {
            (longest, shape.batch * longest)
        };
        let fewest = if shape.hides_kv_len() { FEWEST_UNEVEN_PARTS } else { 1 };
        let wanted = (SHARE * multiprocessors as usize / heads.max(1)).clamp(fewest, MOST_PARTS);
        let parts = longest.div_ceil(longest.div_ceil(wanted));

        let product = |factors: [usize; 3]| factors.into_iter().try_fold(1, usize::checked_mul);
        let block_bytes = product([shape.kv_heads, of_head, format.block_bytes() as usize]);
        let thread_blocks = product([heads, parts, 1]).filter(|&blocks| i32::try_from(blocks).is_ok());
        let Some((block_bytes, thread_blocks)) = block_bytes.filter(|&bytes| bytes < 1 << 62).zip(thread_blocks) else {
            fail!(Unsupported, "the call has too many sequences, heads and keys to quantise at once; split its batch");
        };
        let channels_bytes = format.channels_bytes() as usize;
        let channels_of_parts = block_bytes + heads * channels_bytes;
        let layout = Quantised {
            channels: block_bytes as u64,
            channels_of_parts: channels_of_parts as u64,
            blocks_of_head: of_head as u64,
            blocks_of_sequence: of_sequence as u32,
            kv_heads: shape.kv_heads as u32,
            parts: parts as u32,
            ..Quantised::default()
        };
        let end = start + ALIGNMENT + channels_of_parts + thread_blocks * channels_bytes;
        Ok(Self { layout, start, end, grid: [thread_blocks as u32, format.pass_threads()] })
    }

    /// The kernels' argument, for a workspace at this address.
    pub fn at(&self, workspace: usize, smooth_k: bool) -> Quantised {
        let blocks = (workspace + self.start).next_multiple_of(ALIGNMENT) as u64;
        let (channels, channels_of_parts) = (blocks + self.layout.channels, blocks + self.layout.channels_of_parts);
        Quantised { blocks, channels, channels_of_parts, smooth_k: smooth_k.into(), ..self.layout }
    }
}
