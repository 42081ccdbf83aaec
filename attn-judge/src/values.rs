//! Fills Q, K and V with the values that a case asks for.

use fastrand::Rng;

use crate::case::{Case, Values};
use crate::host::Host;
use crate::layout::map;

/// Changes normal values.
pub fn shape(case: &Case, [q, k, v]: [&mut Host; 3], rng: &mut Rng) {
    let change = |host: &mut Host, value: fn([usize; 3], f32) -> f32| *host = map(case.layout, host, value);
    match case.values {
        Values::Random => {}
        Values::Counting => q.values.fill(0.0),
        Values::Ones => {
            q.values.fill(0.0);
            v.values.fill(1.0);
        }
        Values::PositiveV => *v = Host::from_fn(case.dtype, &v.shape, |_| 0.5 + rng.f32()),
        Values::Rising(rise) => {
            let (dim, kv_len) = (case.qk_dim, case.score_shape()[3]);
            let ramp = |token: usize| rise * (dim as f32).sqrt() / 8.0 * (token % kv_len) as f32 / kv_len as f32;
            *k = map(case.layout, k, |[_, token, channel], value| if channel == 0 { ramp(token) } else { value });
            q.values.iter_mut().step_by(dim).for_each(|first_channel| *first_channel = 8.0);
        }
        Values::IdentityV => change(v, |[_, token, channel], _| f32::from(token == channel)),
        Values::Outliers => {
            change(k, |[head, _, channel], value| value + if channel % 29 == 3 + head { 60.0 } else { 0.0 });
            change(v, |[.., channel], value| value * [30.0, 1.0, 1e-3, 1.0, 1.0][channel % 5]);
        }
        Values::Zeros => {
            for host in [q, k, v] {
                change(host, |[head, token, channel], value| {
                    let is_zero = head == 1 || token % 9 == 4 || (60..330).contains(&token) || channel % 7 == 2;
                    if is_zero { 0.0 } else { value }
                });
            }
        }
        Values::Uneven => {
            change(q, |[_, token, _], value| value * if token % 128 == 3 { 12.0 } else { 1.0 });
            change(k, |[_, token, _], value| value * if token % 64 == 5 { 3.0 } else { 1.0 });
        }
    }
}
