//! Evens out a call whose tiles fill only part of the multiprocessors' last round.

use attn_spec::cuda::{Family, Launch};

use crate::plan::Problem;

/// Queries of one consumer. A short tile leaves one consumer idle, and takes that much less time.
const GROUP_ROWS: usize = 64;
/// Beyond it, a fraction of a round is no gain.
const MOST_ROUNDS: usize = 12;
/// All heads then run together. With fewer multiprocessors for each key head, main memory would be the limit.
const FEWEST_READERS: usize = 4;

/// The tiles to cut each head into, if it pays to have more than it needs, some of them short.
pub fn tiles(problem: &Problem, launch: Launch, multiprocessors: usize) -> Option<usize> {
    let shape = &problem.shape;
    let is_even = problem.program.mask.is_none() && !shape.is_ragged();
    let is_shared = FEWEST_READERS * shape.batch * shape.kv_heads <= multiprocessors;
    let is_tall = launch.family == Family::Hopper && launch.rows as usize == 3 * GROUP_ROWS;
    (is_even && is_shared && is_tall)
        .then(|| fill_rounds(shape.q_len.div_ceil(GROUP_ROWS), shape.batch * shape.q_heads, multiprocessors))?
}

/// For heads of `groups` groups of queries, in tiles of three or two.
fn fill_rounds(groups: usize, heads: usize, multiprocessors: usize) -> Option<usize> {
    let rounds_of = |tiles: usize| (tiles * heads).div_ceil(multiprocessors);
    let fewest = groups.div_ceil(3);
    let rounds = rounds_of(fewest);
    let tiles = (rounds * multiprocessors).checked_div(heads)?.min(groups / 2);
    let has_short_round = rounds_of(groups - 2 * tiles) < rounds;
    (tiles > fewest && has_short_round && rounds <= MOST_ROUNDS).then_some(tiles)
}

#[test]
fn short_tiles_fill_the_last_round() {
    let tiles = |q_len: usize, heads| fill_rounds(q_len.div_ceil(GROUP_ROWS), heads, 132);
    assert_eq!([1024, 2048, 4096, 8192].map(|q_len| tiles(q_len, 16)), [8, 16, 24, 49].map(Some));
    // Full rounds, many rounds, too few queries for a second tile, and nothing at all.
    assert_eq!([tiles(192 * 33, 8), tiles(32768, 32), tiles(130, 1), tiles(0, 4), tiles(4096, 0)], [None; 5]);
}
