//! How much work a problem is, and what its workspace holds: a counter, a ragged batch's order, and the block map.

use attn_spec::Arg;
use attn_spec::cuda::{Family, Launch, Params, Strided};
use attn_spec::ir::{Expr, Node, Var};

use crate::Result;
use crate::call::Call;
use crate::error::fail;
use crate::plan::Problem;
use crate::shape::Shape;

/// Where the order starts. The counter comes before it.
pub const ORDER_OFFSET: usize = 64;

/// The tiles of a problem.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Of a sequence, or at most of a whole ragged batch.
    pub tiles: u32,
    /// Of the whole call, at most.
    pub works: u32,
}

impl Extent {
    pub fn of(shape: &Shape, launch: Launch) -> Result<Self> {
        let rows = launch.rows as usize;
        let (tiles, batch) = if shape.is_ragged() {
            ((shape.q_len / rows + shape.batch).min(shape.q_len), 1)
        } else {
            (shape.q_len.div_ceil(rows), shape.batch)
        };
        let works = [batch, shape.q_heads, launch.slices as usize].into_iter().try_fold(tiles, usize::checked_mul);
        let Some(works) = works.and_then(|works| i32::try_from(works).ok()) else {
            fail!(Unsupported, "the call has more than 2^31 tiles of {rows} queries; split its batch");
        };
        Ok(Self { tiles: tiles as u32, works: works as u32 })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub extent: Extent,
    /// Whether a run whose work is uneven shares it out by a counter.
    pub has_counter: bool,
    /// Whether one thread block stays on each multiprocessor.
    pub persistent: bool,
    map_offset: usize,
    /// Of a row of the map.
    blocks: usize,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(shape: &Shape, launch: Launch, map: Option<&MapReads>, multiprocessors: u32) -> Result<Self> {
        let (extent, blocks) = (Extent::of(shape, launch)?, shape.kv_len.div_ceil(launch.keys as usize));
        let map_offset = ORDER_OFFSET + if shape.is_ragged() { 8 * (shape.batch + 1) } else { 0 };
        let map_bytes = map.map_or(0, |map| map.bytes(shape, extent, blocks));
        // Two rounds pair long work with short by themselves, and clearing a counter would cost more than it gains.
        let persistent = launch.family == Family::Hopper;
        let has_counter = persistent && extent.works > 2 * multiprocessors;
        let needed = shape.is_ragged() || map.is_some() || has_counter;
        Ok(Self {
            extent,
            has_counter,
            persistent,
            map_offset,
            blocks,
            bytes: if needed { map_offset + map_bytes } else { 0 },
        })
    }

    /// `params`, with how the work is cut and dealt out. It leaves the block map to [`map`](Self::map).
    pub fn schedule(&self, params: Params, problem: &Problem, call: &Call, multiprocessors: u32) -> Params {
        let (masked, ragged) = (problem.program.mask.is_some(), problem.shape.is_ragged());
        let uneven = masked || ragged || call.arrays.kv_lens.is_some();
        Params {
            counter: if self.has_counter && uneven { call.workspace as u64 } else { 0 },
            order: if ragged { (call.workspace + ORDER_OFFSET) as u64 } else { 0 },
            tiles: self.extent.tiles,
            // Twice the resident thread blocks: on average a tile is half as long as the longest.
            tail: if masked { if self.persistent { 2 } else { 4 } } else { 0 } * multiprocessors,
            works: self.extent.works,
            ..params
        }
    }

    /// The block map of this call, and its number of entries.
    pub fn map(&self, reads: &MapReads, shape: &Shape, call: &Call) -> (Strided, usize) {
        reads.locate(shape, self.extent, self.blocks, call, self.map_offset)
    }
}

/// The coordinates that the mapped part of a mask reads.
pub struct MapReads {
    /// Each with the parameter and the axis that it indexes, if that is all that this use of it does.
    uses: Vec<(Var, Option<(usize, usize)>)>,
}

impl MapReads {
    pub fn of(mapped: &Expr) -> Self {
        let mut uses = Vec::new();
        for node in mapped.nodes() {
            for (axis, id) in node.operands().enumerate() {
                if let Node::Var(var) = mapped.nodes()[id] {
                    uses.push((var, if let Node::Load(slot, ..) = node { Some((*slot, axis)) } else { None }));
                }
            }
        }
        Self { uses }
    }

    /// Of a map with rows of `blocks` entries. A plan serves tensors of any broadcast, so it is the largest.
    pub fn bytes(&self, shape: &Shape, extent: Extent, blocks: usize) -> usize {
        blocks * self.sizes(shape, extent, None).iter().product::<usize>()
    }

    /// The map of this call at `offset` in its workspace, and its number of entries.
    pub fn locate(&self, shape: &Shape, extent: Extent, blocks: usize, call: &Call, offset: usize) -> (Strided, usize) {
        let (mut strides, mut entries) = ([0; 3], blocks);
        for (stride, size) in strides.iter_mut().zip(self.sizes(shape, extent, Some(call))) {
            *stride = entries as i64;
            entries *= size;
        }
        let varies = self.varies(shape, Some(call));
        let [row, head, batch] = std::array::from_fn(|axis| if varies[axis] { strides[axis] } else { 0 });
        (Strided { address: (call.workspace + offset) as u64, batch, head, row }, entries)
    }

    /// Whether entries differ between tiles, between heads and between sequences. Without a call, whether they could.
    fn varies(&self, shape: &Shape, call: Option<&Call>) -> [bool; 3] {
        let moves = |args: &[Arg], (slot, axis): (usize, usize)| args[slot].strides[axis] != 0;
        let counts = |index: Option<_>| index.zip(call).is_none_or(|(index, call)| moves(&call.args, index));
        let reads = |var| self.uses.iter().any(|&(read, index)| read == var && counts(index));
        // The tiles of a ragged batch are numbered through all its sequences.
        let tile = shape.is_ragged() || reads(Var::QIdx) || reads(Var::QPos);
        let batch = !shape.is_ragged() && (reads(Var::Batch) || call.is_none_or(|call| call.arrays.kv_lens.is_some()));
        [tile, reads(Var::Head), batch]
    }

    fn sizes(&self, shape: &Shape, extent: Extent, call: Option<&Call>) -> [usize; 3] {
        let (sizes, varies) = ([extent.tiles as usize, shape.q_heads, shape.batch], self.varies(shape, call));
        std::array::from_fn(|axis| if varies[axis] { sizes[axis] } else { 1 })
    }
}
