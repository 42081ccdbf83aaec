//! The calls on which schedules are checked and timed.

use attn_codegen::cuda::schedule::{Class, Space};

use crate::mock::Sizes;

const PAGE_SIZE: usize = 16;
/// Of all heads together, as in a model of some billions of weights.
const CHANNELS: usize = 2304;
/// Of all sequences together.
const TOKENS: usize = 14_000;

/// A call in which every thread block gets several pieces of work, and the last tile and the last block are partial.
pub fn checked(space: &Space, multiprocessors: usize) -> Sizes {
    let (batch, kv_heads, group, q_len, kv_len) =
        if space.family.is_packed() { (3, 2, 4, 2, 3001) } else { (2, multiprocessors / 4 + 1, 2, 333, 1101) };
    Sizes { batch, q_heads: group * kv_heads, kv_heads, q_len, kv_len, page_size: PAGE_SIZE, window: 700 }
}

/// Unlike calls of a class, so that a schedule can't win by the luck of dividing one of them evenly.
///
/// `shrink` divides every size, and so takes them out of their class.
pub fn timed(space: &Space, class: Class, shrink: usize) -> Vec<Sizes> {
    let tiled = |reach: usize, group: usize| {
        let features = space.key.variant.features;
        let is_bounded = features.window_left && (features.causal || features.window_right);
        let len = if is_bounded { 2 * reach } else { reach };
        let kv_heads = (CHANNELS / (space.key.qk_dim * group)).max(1);
        let window = if features.causal { reach } else { reach / 2 };
        [(TOKENS + len / 2) / len, group, kv_heads, len, len, window]
    };
    let decode = |(mib, batch, kv_heads, group): (usize, usize, usize, usize)| {
        let row_bytes = (space.key.qk_dim + space.key.v_dim) * space.key.kv_dtype().size();
        let kv_len = (mib << 20) / (batch * kv_heads * row_bytes);
        [batch, group, kv_heads, 1, kv_len, kv_len]
    };
    // The less there is to read, the more the best split depends on the sequences and the heads.
    let calls = match class {
        Class::Short => vec![tiled(1024, 1), tiled(1700, 3)],
        Class::Medium => vec![tiled(4096, 1), tiled(6500, 3)],
        Class::Long => vec![tiled(16_384, 1), tiled(10_000, 3)],
        Class::Small => [(2, 1, 2, 8), (3, 1, 8, 4), (7, 1, 4, 7), (13, 5, 8, 4)].map(decode).into(),
        Class::Large => [(24, 1, 4, 7), (70, 1, 8, 4), (220, 14, 8, 5)].map(decode).into(),
        Class::Huge => [(420, 25, 4, 7), (600, 150, 8, 4)].map(decode).into(),
    };
    let shrunk = calls.into_iter().map(|sizes| {
        let [batch, group, kv_heads, q_len, kv_len, window] = sizes.map(|size| (size / shrink).max(1));
        // Fewer queries would go to the decode kernel.
        let q_len = if space.family.is_packed() { q_len } else { q_len.max(17) };
        Sizes { batch, q_heads: group * kv_heads, kv_heads, q_len, kv_len, page_size: PAGE_SIZE, window }
    });
    shrunk.collect()
}

#[test]
fn timed_calls_are_of_their_class() {
    use attn_spec::cuda::{Family, SHARED_SM90};
    let keys = crate::catalog::entries().into_iter().map(|entry| entry.key).filter(|key| key.qk_dim <= 256);
    let spaces = keys.flat_map(|key| Family::ALL.map(|family| Space::new(&key, family, SHARED_SM90))).flatten();
    for space in spaces {
        for &class in Class::all(space.family) {
            for Sizes { batch, q_heads, kv_heads, q_len, kv_len, window, .. } in timed(&space, class, 1) {
                let (key, features) = (&space.key, space.key.variant.features);
                let found = if space.family.is_packed() {
                    Some(Class::of_decode(batch * kv_heads * kv_len * (key.qk_dim + key.v_dim) * key.kv_dtype().size()))
                } else {
                    let reach = if features.window_left { window << u8::from(features.window_right) } else { kv_len };
                    Class::of_tiled(batch * q_heads * q_len, reach, 132)
                };
                assert_eq!(found, Some(class), "{key}");
            }
        }
    }
}
