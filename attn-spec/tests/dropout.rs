//! The generator of dropout's draws.

use attn_spec::dropout::{Rate, Stream, draw};

fn draw_at(stream: Stream, q_idx: u32, kv_pos: u32) -> u32 {
    draw(stream.row(q_idx), stream.column(kv_pos))
}

/// A saved seed must give the same mask in every release. The values come from the formulas in Python's integers.
#[test]
fn draws_never_change() {
    assert_eq!(draw_at(Stream::new([0, 0], 0, 0), 0, 0), 0x7c3d_2e94);
    assert_eq!(draw_at(Stream::new([1, 2], 3, 4), 5, 6), 0x6e25_4a10);
    assert_eq!(draw_at(Stream::new([u64::MAX, 1 << 40], 70_000, 127), 1 << 30, 99), 0x3abc_400b);
}

#[test]
fn a_rate_keeps_the_expected_sum() {
    assert_eq!(Rate::new(0.0), Rate { threshold: 0, boost: 1.0 });
    assert_eq!(Rate::new(0.75), Rate { threshold: 3 << 30, boost: 4.0 });
    assert_eq!(Rate::new(1.0), Rate { threshold: u32::MAX, boost: 0.0 });
}

const SIDE: u32 = 256;

/// Fails if the share of places for which `holds` is over five deviations from `chance`.
#[track_caller]
fn assert_chance(chance: f64, holds: impl Fn(u32, u32) -> bool) {
    let (places, count) = (f64::from(SIDE * SIDE), (0..SIDE * SIDE).filter(|at| holds(at / SIDE, at % SIDE)).count());
    let deviations = (count as f64 - chance * places) / (chance * (1.0 - chance) * places).sqrt();
    assert!(deviations.abs() < 5.0, "{count} of {places} is {deviations:.1} deviations from {chance}");
}

#[test]
fn weights_are_dropped_at_the_rate_whatever_happens_to_their_neighbours() {
    for (state, probability) in [([0, 0], 0.5), ([42, 4], 0.1), ([1 << 63, 1], 0.9)] {
        let (stream, chance) = (Stream::new(state, 1, 2), f64::from(probability));
        let drops = |q, k| draw_at(stream, q, k) < Rate::new(probability).threshold;
        assert_chance(chance, drops);
        for (down, right) in [(0, 1), (1, 0), (1, 1), (0, 64), (128, 0)] {
            assert_chance(chance.powi(2), |q, k| {
                drops(2 * q + 1, 2 * k + 1) && drops(2 * q + 1 + down, 2 * k + 1 + right)
            });
        }
        // A draw is a row's hash times a column's, so a pattern would show first in the corners of a square.
        assert_chance(chance.powi(4), |q, k| (0..4).all(|corner| drops(2 * q + corner / 2, 2 * k + corner % 2)));
    }
}

#[test]
fn streams_that_differ_in_one_word_or_by_an_exchange_are_independent() {
    let words = [
        ([1, 2], 3, 4),
        ([2, 2], 3, 4),
        ([1, 3], 3, 4),
        ([1, 2], 4, 4),
        ([1, 2], 3, 5),
        ([2, 1], 3, 4),
        ([1, 2], 4, 3),
    ];
    let [first, others @ ..] = words.map(|(state, batch, head)| Stream::new(state, batch, head));
    for other in others {
        assert_chance(0.5, |q, k| (draw_at(first, q, k) ^ draw_at(other, q, k)) >> 31 == 0);
    }
}
