//! Which weights dropout keeps: a function of the seed, the offset and the weight's place, for every back end.
//!
//! A query and a key are each hashed once, and a weight then costs one multiply-add. The draws of a row are
//! independent, as are those of a column, and the cost is the same whichever of the two a kernel walks.

/// The step between the counters of neighbouring places: 2^64 over the golden ratio.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// The multipliers of SplitMix64's finaliser.
pub const WIDE_FACTORS: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];
/// The multipliers of Wellons's `lowbias32`.
pub const FACTORS: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

/// A probability of dropping, in the form that kernels take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// A weight is kept if its draw is at least this.
    pub threshold: u32,
    /// What kept weights are multiplied by. The LSE is that of all weights.
    pub boost: f32,
}

impl Rate {
    /// For a probability from 0 to 1.
    pub fn new(probability: f32) -> Self {
        let threshold = (f64::from(probability) * 2f64.powi(32)) as u32;
        Self { threshold, boost: if probability < 1.0 { (1.0 - probability).recip() } else { 0.0 } }
    }
}

/// The draws of one query head of one sequence: where the three hashes start to count.
#[derive(Clone, Copy, Debug)]
pub struct Stream([u32; 3]);

impl Stream {
    /// `state` is the seed and the offset.
    pub fn new([seed, offset]: [u64; 2], batch: u32, head: u32) -> Self {
        let absorb = |state: u64, word: u64| mix_wide(state.wrapping_add(GOLDEN) ^ word);
        let first = [seed, offset, u64::from(batch) << 32 | u64::from(head)].into_iter().fold(0, absorb);
        Self([first as u32, (first >> 32) as u32, absorb(first, 0) as u32])
    }

    /// A query's factor and addend. `q_idx` counts from the start of its sequence.
    #[inline(always)]
    pub fn row(self, q_idx: u32) -> [u32; 2] {
        [hash(self.0[0], q_idx) | 1, hash(self.0[1], q_idx)]
    }

    /// A key's hash.
    #[inline(always)]
    pub fn column(self, kv_pos: u32) -> u32 {
        hash(self.0[2], kv_pos)
    }
}

/// The draw of the weight in a [row](Stream::row) and a [column](Stream::column).
#[inline(always)]
pub fn draw([factor, addend]: [u32; 2], column: u32) -> u32 {
    factor.wrapping_mul(column).wrapping_add(addend)
}

#[inline(always)]
fn hash(start: u32, index: u32) -> u32 {
    let x = index.wrapping_mul((GOLDEN >> 32) as u32).wrapping_add(start);
    let x = (x ^ x >> 16).wrapping_mul(FACTORS[0]);
    let x = (x ^ x >> 15).wrapping_mul(FACTORS[1]);
    x ^ x >> 16
}

fn mix_wide(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(WIDE_FACTORS[0]);
    let x = (x ^ x >> 27).wrapping_mul(WIDE_FACTORS[1]);
    x ^ x >> 31
}
