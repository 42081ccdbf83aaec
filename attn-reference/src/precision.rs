use half::{bf16, f16};

/// A floating-point type that attention is computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the type of the same name")]
pub enum Precision {
    F64,
    F32,
    F16,
    Bf16,
}

impl Precision {
    /// The nearest value of this type. One that is out of range stays an f32, so that a large mask is still only added.
    #[inline]
    pub fn round(self, value: f64) -> f64 {
        let single = value as f32;
        let rounded = match self {
            Self::F64 => return value,
            Self::F32 => single,
            Self::F16 => f16::from_f32(single).to_f32(),
            Self::Bf16 => bf16::from_f32(single).to_f32(),
        };
        f64::from(if rounded.is_finite() { rounded } else { single })
    }

    /// The type that sums and the softmax are computed in, as in PyTorch.
    pub(crate) fn accumulator(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// The gap between neighbouring values near `magnitude`, at its widest.
    pub(crate) fn step(self, magnitude: f64) -> f64 {
        let (epsilon, least_normal) = match self {
            Self::F64 => (f64::EPSILON, f64::MIN_POSITIVE),
            Self::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            Self::F16 => (f16::EPSILON.into(), f16::MIN_POSITIVE.into()),
            Self::Bf16 => (bf16::EPSILON.into(), bf16::MIN_POSITIVE.into()),
        };
        epsilon * magnitude.max(least_normal)
    }

    pub(crate) fn dot(self, a: &[f32], b: &[f32]) -> f64 {
        if self == Self::F32 {
            return a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>().into();
        }
        // Several sums, so that it vectorises. An f32 sum of 16-bit products would round to the same 16-bit value.
        let product = |(&a, &b): (&f32, &f32)| f64::from(a) * f64::from(b);
        let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
        let mut sums = [0.0; 8];
        for (a, b) in a_chunks.iter().zip(b_chunks) {
            sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += product(pair));
        }
        self.round(sums.into_iter().chain(a_rest.iter().zip(b_rest).map(product)).sum())
    }

    /// `exp(score - top)`, and 0 for a hidden key whatever `top` is.
    pub(crate) fn exp_below(self, score: f64, top: f64) -> f64 {
        if score == f64::NEG_INFINITY { 0.0 } else { self.round(self.round(score - top).exp()) }
    }

    /// Adds `row` times `weight` to `sums`, in the accumulator's type.
    pub(crate) fn accumulate(self, sums: &mut [f64], weight: f64, row: &[f32]) {
        let pairs = sums.iter_mut().zip(row);
        if self == Self::F64 {
            pairs.for_each(|(sum, &value)| *sum += weight * f64::from(value));
        } else {
            pairs.for_each(|(sum, &value)| *sum = f64::from(*sum as f32 + weight as f32 * value));
        }
    }

    /// The sum of `rows`, each times its weight.
    pub(crate) fn mix<'a>(self, dim: usize, rows: impl Iterator<Item = (f64, &'a [f32])>) -> Vec<f64> {
        let mut sums = vec![0.0; dim];
        rows.for_each(|(weight, row)| self.accumulate(&mut sums, weight, row));
        sums.into_iter().map(|sum| self.round(sum)).collect()
    }
}
