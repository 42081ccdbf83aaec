//! Every class of head dim.

use attnsmith::{DType, Device};

use super::Check;
use super::rows::at_tile_edges;
use crate::case::{Case, Memory};
use crate::memory::Strides;

/// Query and value dims that have, or might have, a tiled kernel of their own.
const TILED: [(usize, usize); 13] = [
    (32, 32),
    (64, 64),
    (96, 96),
    (128, 128),
    (160, 160),
    (192, 192),
    (256, 256),
    (512, 512),
    (1024, 1024),
    (192, 128),
    (64, 256),
    (576, 512),
    (1024, 64),
];

/// Multiples of 8 that leave part of a tile's channels unused, in groups that are likely to share kernels.
const PARTIAL: [&[(usize, usize)]; 6] = [
    &[(8, 8), (16, 16), (24, 24), (40, 40), (56, 8), (48, 64)],
    &[(72, 72), (80, 80), (88, 88)],
    &[(104, 104), (112, 112), (120, 72)],
    &[(136, 136), (200, 200), (248, 224)],
    &[(264, 264), (320, 320), (384, 504)],
    &[(520, 520), (768, 768), (1016, 1016)],
];

const ODD: [&[(usize, usize)]; 2] =
    [&[(1, 1), (2, 3), (7, 7), (20, 20), (63, 65), (100, 100)], &[(129, 127), (257, 255), (1023, 1), (1, 1023)]];

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let mut checks = Vec::new();
    for (position, (qk_dim, v_dim)) in TILED.into_iter().enumerate() {
        let base = Case { v_dim, ..Case::new([DType::Bf16, DType::F16][position % 2], qk_dim) }.causal();
        let check = Check::new(format!("dim::tiled_{qk_dim}_{v_dim}"), move |rig| at_tile_edges(rig, &base));
        checks.push(check.quick_if(qk_dim == v_dim && [64, 96, 128, 256, 512, 1024].contains(&qk_dim)));
    }
    for (position, dims) in PARTIAL.into_iter().enumerate() {
        let check = Check::cases(format!("dim::partial_from_{}", dims[0].0), move || with_dims(DType::Bf16, dims));
        checks.push(check.quick_if(position == 1));
    }
    for (position, dims) in ODD.into_iter().enumerate() {
        for dtype in [DType::F32, DType::F16] {
            let check = Check::cases(format!("dim::odd_{dtype}_from_{}", dims[0].0), move || with_dims(dtype, dims));
            checks.push(check.quick_if(position == 0 && dtype == DType::F32));
        }
    }
    checks.push(Check::cases("dim::f32", || with_dims(DType::F32, &[(64, 64), (80, 128), (256, 256), (1024, 1024)])));
    checks
}

/// With NaN after each row's last channel, for a kernel that reads a whole tile's to find.
fn with_dims(dtype: DType, dims: &[(usize, usize)]) -> Vec<Case> {
    let cases = |&(qk_dim, v_dim)| {
        let base = Case { v_dim, ..Case::new(dtype, qk_dim) };
        [base.dense(1, 70, 150).memory(Memory::all(Strides::Gapped)), base.heads(4, 2).dense(2, 1, 70)]
    };
    dims.iter().flat_map(cases).collect()
}
