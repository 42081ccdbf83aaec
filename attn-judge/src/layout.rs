//! Finds rows in tensors that have a case's layout.

use std::ops::Range;

use attn_reference::Rows;
use attn_spec::Layout;

use crate::host::Host;

pub fn rows(layout: Layout, host: &Host) -> Rows<'_> {
    let Host { values, shape, .. } = host;
    match layout {
        Layout::Tnd => Rows::tnd(values, std::array::from_fn(|axis| shape[axis])),
        Layout::Bsnd => Rows::bsnd(values, std::array::from_fn(|axis| shape[axis])),
        _ => Rows::bnsd(values, std::array::from_fn(|axis| shape[axis])),
    }
}

pub fn heads(layout: Layout, host: &Host) -> usize {
    host.shape[if layout == Layout::Bsnd { 2 } else { 1 }]
}

/// The same tensor with each element replaced, given its head, its token, its channel and its value.
pub fn map(layout: Layout, host: &Host, mut value: impl FnMut([usize; 3], f32) -> f32) -> Host {
    let (heads, dim) = (heads(layout, host), host.dim());
    Host::from_fn(host.dtype, &host.shape, |at| {
        let row = at / dim;
        let (head, token) = match layout {
            Layout::Tnd => (row % heads, row / heads),
            Layout::Bsnd => (row % heads, row / heads % host.shape[1]),
            _ => (row / host.shape[2] % heads, row % host.shape[2]),
        };
        value([head, token, at % dim], host.values[at])
    })
}

/// The rows that lie outside each sequence's range of tokens, as ranges of the values.
pub fn unused_rows(layout: Layout, host: &Host, used: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let (index, dim) = (rows(layout, host), host.dim());
    let mut is_used = vec![false; host.values.len() / dim];
    for (batch, tokens) in used.enumerate() {
        for head in 0..heads(layout, host) {
            tokens.clone().for_each(|token| is_used[index.offset(batch, head, token) / dim] = true);
        }
    }
    (0..is_used.len()).filter(|&row| !is_used[row]).map(|row| row * dim..(row + 1) * dim).collect()
}
