//! The two matrix products, through the generated loops: [`Dots`] for Q·K and [`Mixer`] for P·V. The backward pass
//! makes its five from the same two.

mod dots;
mod mixer;
pub mod pack;
#[cfg(target_arch = "x86_64")]
mod pairs;

use attn_spec::DType;

pub use self::dots::Dots;
pub use self::mixer::Mixer;
use super::Isa;
use super::loops::{BAND_ROWS, DIRECT_ROWS, Direct, Loops, Packed, Word};
use crate::plan::Problem;

/// With more rows than this to share a tile, packing it pays for itself.
const MOST_DIRECT_ROWS: usize = 16;
/// The same for AMX's tiles, as measured on Sapphire Rapids.
const MOST_DIRECT_ROWS_BESIDE_TILES: usize = 8;

/// The loops of one product.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    Packed(&'static Packed),
    Direct(&'static Direct),
}

impl Method {
    /// The most rows that a product takes at once. Loops may touch that many.
    pub fn band_rows(self) -> usize {
        if let Self::Packed(_) = self { BAND_ROWS } else { DIRECT_ROWS }
    }

    pub fn isa(self) -> Isa {
        match self {
            Self::Packed(loops) => loops.isa,
            Self::Direct(loops) => loops.isa,
        }
    }

    fn is_in_pairs(self) -> bool {
        matches!(self, Self::Packed(loops) if loops.word == Word::Pair)
    }
}

/// The loops that a plan runs: for the products over `qk_dim`, and for those over `v_dim`.
#[derive(Clone, Copy, Debug)]
pub struct Chosen {
    pub packed: [&'static Packed; 2],
    /// Only for the exact forward pass.
    direct: Option<[&'static Direct; 2]>,
}

impl Chosen {
    pub fn new(loops: &Loops, isa: Isa, problem: &Problem) -> Self {
        let Problem { shape, key, .. } = problem;
        let head = if key.storage.latent { shape.v_dim } else { shape.qk_dim };
        let pairs_if = |fits: bool| if fits && isa >= Isa::Avx512Bf16 { Word::Pair } else { Word::Float };
        let is_bf16 = shape.dtype == DType::Bf16;
        let words = match key.quant {
            // An E4M3 is a `bf16`, and so is a `bf16` that has been rounded to f16.
            Some(quant) => [isa.codes(), pairs_if(is_bf16 || quant.pv_dtype == DType::E4M3)],
            None => {
                let depths = [shape.qk_dim, if key.backward { shape.v_dim } else { head }];
                [pairs_if(is_bf16 && depths.iter().all(|depth| depth.is_multiple_of(2))); 2]
            }
        };
        let parts = [[head, shape.qk_dim - head], [shape.v_dim, 0]];
        Self {
            packed: [loops.packed(isa, words[0], shape.qk_dim), loops.packed(isa, words[1], shape.v_dim)],
            direct: (key.quant.is_none() && !key.backward)
                .then(|| parts.map(|parts| loops.direct(isa, shape.kv_dtype, parts))),
        }
    }

    /// For a tile that this many rows share.
    pub fn methods(&self, rows: usize) -> [Method; 2] {
        let most = if self.packed[1].isa == Isa::Amx { MOST_DIRECT_ROWS_BESIDE_TILES } else { MOST_DIRECT_ROWS };
        match self.direct {
            Some(direct) if rows <= most => direct.map(Method::Direct),
            _ => self.packed.map(Method::Packed),
        }
    }
}
