//! The contents of masks.

use attn_spec::DType;
use fastrand::Rng;

use crate::host::{Host, normal};

/// Wider than any tile's step, so that every kernel meets empty, full and partial tiles.
const BLOCK: usize = 256;

/// Which keys a mask hides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// A third of them, and all of them in every seventh row.
    Scattered,
    /// Blocks that are empty, full, full but for one key, and empty but for one key.
    Blocks,
    /// A growing number at the start of each row, as left padding does.
    Prefix,
    /// As `Scattered`, with the type's lowest number in place of `-inf`.
    Lowest,
}

/// A boolean or additive mask.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    pub dtype: DType,
    pub pattern: Pattern,
    /// One letter an axis, right-aligned to `bhqk`. `1` broadcasts.
    pub axes: &'static str,
}

impl Mask {
    pub fn new(dtype: DType, pattern: Pattern, axes: &'static str) -> Self {
        Self { dtype, pattern, axes }
    }

    /// `sizes` are those of the axes that it doesn't broadcast.
    pub fn generate(&self, sizes: &[usize], true_hides: bool, rng: &mut Rng) -> Host {
        let lens = self.axes.chars().zip(&sizes[sizes.len() - self.axes.len()..]);
        let shape: Vec<usize> = lens.map(|(axis, &len)| if axis == '1' { 1 } else { len }).collect();
        let (keys, rows) = (shape[shape.len() - 1], shape.iter().rev().nth(1).copied().unwrap_or(1));
        Host::from_fn(self.dtype, &shape, |at| {
            let (plane, row, key) = (at / keys / rows, at / keys % rows, at % keys);
            let visible = match self.pattern {
                Pattern::Scattered | Pattern::Lowest => (plane + row) % 7 != 2 && rng.u8(..3) != 0,
                Pattern::Prefix => key >= (plane + row + 1) * 97 % (keys + 1),
                Pattern::Blocks => {
                    let is_odd_one = key % BLOCK == 131 && row % BLOCK == 77 % rows;
                    let block_row = if rows < BLOCK { row } else { row / BLOCK };
                    [false, true, !is_odd_one, is_odd_one][(plane + block_row * 3 + key / BLOCK) % 4]
                }
            };
            match (self.dtype, visible, self.pattern) {
                (DType::Bool, ..) => f32::from(visible != true_hides),
                (_, true, _) => normal(rng),
                (dtype, false, Pattern::Lowest) => lowest(dtype),
                _ => f32::NEG_INFINITY,
            }
        })
    }
}

fn lowest(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => half::f16::MIN.to_f32(),
        DType::Bf16 => half::bf16::MIN.to_f32(),
        _ => f32::MIN,
    }
}
