//! A tiling as a word of the sweep file.

use attn_codegen::cuda::{Hopper, Pipeline, Tiling};
use attn_spec::Implementation;

/// `tuned` and `portable` are the generator's own choices. `128x64:2` is `mma.sync` with 2 bands a warp.
///
/// `128x128:2,2,2` is a Hopper tiling with its stages of Q, K and V. After it may come `:o` (optimistic), `:f` (the
/// consumers run freely), `:r64` (channels of Q in registers), `:e16` (early keys), `:p256` (channels of a part of K)
/// and `:s2` (sides).
pub fn parse(word: &str, (qk_dim, v_dim): (usize, usize)) -> Option<(Implementation, Option<Tiling>)> {
    if let Ok(implementation) = word.parse() {
        return Some((implementation, None));
    }
    let (dims, parts) = (Tiling::of_dims(qk_dim, v_dim), word.split(':').collect::<Vec<_>>());
    let numbers = |at: usize| parts.get(at)?.split([',', 'x']).map(|n| n.parse().ok()).collect::<Option<Vec<u32>>>();
    let setting = |letter| parts.iter().find_map(|part| part.strip_prefix(letter)?.parse().ok());
    let [rows, keys] = numbers(0)?[..] else { return None };
    let (implementation, pipeline) = match numbers(1)?[..] {
        [bands] => (Implementation::Portable, Pipeline::Ampere { bands }),
        [q, k, v] => {
            let hopper = Hopper {
                stages: [q, k, v],
                bias_stages: 0,
                cluster: 1,
                part_dim: setting('p').unwrap_or(dims.qk_dim),
                sides: setting('s').unwrap_or(1),
                held_dim: setting('r').unwrap_or(0),
                early_keys: setting('e').unwrap_or(keys / 2),
                take_turns: rows > 64 && !parts.contains(&"f"),
                optimistic: parts.contains(&"o"),
            };
            (Implementation::Tuned, Pipeline::Hopper(hopper))
        }
        _ => return None,
    };
    Some((implementation, Some(Tiling { rows, keys, pipeline, ..dims })))
}
