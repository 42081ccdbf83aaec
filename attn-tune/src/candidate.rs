//! A tiling as a word of the sweep file.

use attn_codegen::cuda::{Pipeline, Tiling};
use attn_spec::Implementation;

/// `tuned` and `portable` are today's choices. `128x176:2,2,2` is a Hopper tiling with its stages of Q, K and V; `:r64`
/// after it keeps 64 channels of Q in registers and `:f` lets the consumers run freely. `:p256` cuts K into parts of 256
/// channels, and `:s2` has two sides. `128x64:2` is `mma.sync` with 2 bands a warp.
pub fn parse(word: &str, (qk_dim, v_dim): (usize, usize)) -> Option<(Implementation, Option<Tiling>)> {
    if let Ok(implementation) = word.parse() {
        return Some((implementation, None));
    }
    let dims = Tiling::of_dims(qk_dim, v_dim);
    let parts: Vec<&str> = word.split(':').collect();
    let numbers = |at: usize| parts.get(at)?.split([',', 'x']).map(|n| n.parse().ok()).collect::<Option<Vec<u32>>>();
    let [rows, keys] = numbers(0)?[..] else { return None };
    let (implementation, pipeline) = match numbers(1)?[..] {
        [bands] => (Implementation::Portable, Pipeline::Ampere { bands }),
        [q, k, v] => {
            let take_turns = rows > 64 && !parts.contains(&"f");
            let setting = |letter| parts.iter().find_map(|part| part.strip_prefix(letter)?.parse().ok());
            let (part_dim, sides) = (setting('p').unwrap_or(dims.qk_dim), setting('s').unwrap_or(1));
            let held_dim = setting('r').unwrap_or(0);
            let x = parts.iter().find_map(|p| p.strip_prefix('X')?.parse().ok()).unwrap_or(0); // EXPERIMENT
            (Implementation::Tuned, Pipeline::Hopper { stages: [q, k, v], part_dim, sides, held_dim, take_turns, x })
        }
        _ => return None,
    };
    Some((implementation, Some(Tiling { rows, keys, pipeline, ..dims })))
}
