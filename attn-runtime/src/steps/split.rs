//! How context parallelism deals a causal sequence out to ranks.

use std::ops::Range;

use crate::Result;
use crate::error::ensure;

/// The tokens that one of `ranks` takes of a causal sequence: an early chunk and a late one, in that order.
///
/// The late chunk mirrors the early one, so each pair of tokens sees `len + 1` keys and the ranks' work is in
/// proportion to their tokens. Those differ by at most 2, which is under 5% from `len = 42 * ranks` on.
pub fn causal_split(len: usize, ranks: usize, rank: usize) -> Result<[Range<usize>; 2]> {
    ensure!(rank < ranks, "`rank` is {rank}, but there are {ranks} ranks, numbered from 0");
    // The first ranks take the spare pairs, and the last one the middle token of an odd length.
    let (pairs, spare) = (len / 2 / ranks, len / 2 % ranks);
    let [start, end] = [rank, rank + 1].map(|rank| rank * pairs + rank.min(spare));
    let middle = if rank + 1 == ranks { len % 2 } else { 0 };
    Ok([start..end + middle, len - end..len - start])
}
