//! Where in a result the wrong values are.

use std::collections::BTreeMap;

use crate::Query;

/// The ranges listed for one axis, before the rest are summed up.
const MAX_RANGES: usize = 4;

/// Describes elements given as row, column and whether each is wrong: `25% wrong: batch * head 1 query 64-127 column *`.
///
/// `*` is every index that was checked. A range passes over indices that weren't.
pub fn region(elements: impl Iterator<Item = (Query, usize, bool)>) -> String {
    region_of("query", elements)
}

/// As [`region`], with another word for a row.
pub(crate) fn region_of(row: &str, elements: impl Iterator<Item = (Query, usize, bool)>) -> String {
    let mut axes: [BTreeMap<usize, bool>; 4] = Default::default();
    let (mut wrong, mut all) = (0usize, 0usize);
    for (Query { batch, head, q_idx }, column, is_wrong) in elements {
        for (axis, index) in axes.iter_mut().zip([batch, head, q_idx, column]) {
            *axis.entry(index).or_default() |= is_wrong;
        }
        (wrong, all) = (wrong + usize::from(is_wrong), all + 1);
    }
    let [batch, head, query, column] = axes.map(ranges);
    let share = if wrong * 100 < all { wrong.to_string() } else { format!("{}%", wrong * 100 / all.max(1)) };
    format!("{share} wrong: batch {batch} head {head} {row} {query} column {column}")
}

fn ranges(axis: BTreeMap<usize, bool>) -> String {
    let axis: Vec<(usize, bool)> = axis.into_iter().collect();
    if axis.len() > 1 && axis.iter().all(|&(_, wrong)| wrong) {
        return "*".to_owned();
    }
    let runs: Vec<_> = axis.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1).collect();
    let range = |run: &&[(usize, bool)]| match (run[0].0, run[run.len() - 1].0) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let listed = runs.iter().take(MAX_RANGES).map(range).collect::<Vec<_>>().join(",");
    match runs.last() {
        Some(last) if runs.len() > MAX_RANGES => format!("{listed}..{}", last[last.len() - 1].0),
        _ => listed,
    }
}
