//! Whether timings show that a schedule beats the default.

/// The least gain that is worth an entry, for a tiled kernel and for the decode kernel, whose times are steadier.
const LEAST_GAINS: [f64; 2] = [0.01, 0.005];
/// On any one call.
const MOST_LOSS: f64 = 0.005;
/// Standard errors by which a gain must exceed nothing.
const CERTAINTY: f64 = 3.0;

/// Of one call: for each schedule, its time in each round. The first is the default.
pub type Timings = Vec<Vec<f64>>;

/// As logarithms of the default's time over a schedule's. Times are paired by round, since the clock drifts.
pub struct Gain {
    /// The mean, over the calls, of each one's median.
    pub typical: f64,
    least: f64,
    standard_error: f64,
}

impl Gain {
    pub fn of(calls: &[Timings], schedule: usize) -> Self {
        let on_call = |timings: &Timings| {
            let gains: Vec<_> = timings[0].iter().zip(&timings[schedule]).map(|(a, b)| (a / b).ln()).collect();
            let middle = median(gains.clone());
            // A round that something else disturbed moves neither figure. The factor is that for normal noise.
            let spread = 1.86 * median(gains.iter().map(|gain| (gain - middle).abs()).collect());
            (middle, spread * spread / gains.len() as f64)
        };
        let (gains, variances): (Vec<f64>, Vec<f64>) = calls.iter().map(on_call).unzip();
        let count = calls.len() as f64;
        Self {
            typical: gains.iter().sum::<f64>() / count,
            least: gains.iter().copied().fold(f64::INFINITY, f64::min),
            standard_error: variances.iter().sum::<f64>().sqrt() / count,
        }
    }

    pub fn is_clear(&self, decodes: bool) -> bool {
        self.typical.is_finite()
            && self.typical > LEAST_GAINS[usize::from(decodes)].max(CERTAINTY * self.standard_error)
            && self.least > -MOST_LOSS
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[test]
fn only_a_gain_above_the_noise_on_every_call_is_clear() {
    let drifting = vec![100.0, 104.0, 108.0, 112.0, 116.0, 120.0];
    let call = |ratios: [f64; 6]| vec![drifting.clone(), drifting.iter().zip(ratios).map(|(a, b)| a * b).collect()];
    let is_clear = |a, b| Gain::of(&[call(a), call(b)], 1).is_clear(false);
    assert!(is_clear([0.98; 6], [0.98, 0.981, 0.979, 1.5, 0.98, 0.98]), "drift and one bad round hide nothing");
    let slight = Gain::of(&[call([0.993; 6])], 1);
    assert!(!slight.is_clear(false) && slight.is_clear(true), "too small, but for decoding");
    assert!(!is_clear([0.9; 6], [1.02; 6]), "slower on one call");
    let noisy = [0.92, 1.04, 0.94, 1.02, 0.96, 1.0];
    assert!(!is_clear(noisy, noisy), "within the noise");
    assert!(!is_clear([0.0; 6], [f64::NAN; 6]), "no measurement");
}
