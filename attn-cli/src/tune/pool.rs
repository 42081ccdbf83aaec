//! Values on the GPU for made-up calls.

use std::collections::HashMap;

use anyhow::Result;
use attnsmith::{Cuda, DType, Tensor, View};
use fastrand::Rng;

use crate::mock::{Mock, Role};
use crate::workload::encode;

/// Random values repeat after this many. It is prime, so that no two rows are alike.
const PERIOD: usize = 262_139;

/// What masks hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Masks {
    /// As in most tiles of real calls.
    Open,
    /// So that a check takes every path.
    Random,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fill {
    Random,
    Byte(u8),
    /// It depends on the call, and is small.
    Listed,
}

/// A flat tensor for each use, which grows to the largest call so far.
#[derive(Default)]
pub struct Pool(HashMap<(Role, DType, Fill), Tensor<Cuda>>);

impl Pool {
    /// Each of a call's tensors.
    pub fn views(&mut self, cuda: &Cuda, mock: &Mock<'_>, masks: Masks) -> Result<Vec<(Role, View<'_, Cuda>)>> {
        let tensors = mock.tensors();
        let name = |role, dtype| (role, dtype, fill(mock, role, dtype, masks));
        for (role, dtype, shape) in &tensors {
            let (name, len) = (name(*role, *dtype), shape.iter().product());
            if name.2 == Fill::Listed || self.0.get(&name).is_none_or(|tensor| tensor.shape()[0] < len) {
                self.0.remove(&name);
                let bytes = contents(mock, name, len);
                self.0.insert(name, Tensor::from_bytes(cuda, *dtype, &bytes[..len * dtype.size()], &[len])?);
            }
        }
        let view = |(role, dtype, shape): &(Role, DType, Vec<usize>)| {
            let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
            Ok((*role, self.0[&name(*role, *dtype)].view().restride(0, shape, &strides)?))
        };
        tensors.iter().map(view).collect()
    }
}

fn fill(mock: &Mock<'_>, role: Role, dtype: DType, masks: Masks) -> Fill {
    let is_open = dtype == DType::Bool && masks == Masks::Open;
    match role {
        Role::Mask | Role::KeyPadding if is_open => Fill::Byte((!mock.key.variant.features.true_hides).into()),
        Role::TreeMask if is_open => Fill::Byte(1),
        Role::Q | Role::K | Role::V | Role::Mask | Role::KeyPadding | Role::TreeMask | Role::Sinks => Fill::Random,
        Role::PageTable | Role::KvLens | Role::AlibiSlopes => Fill::Listed,
        Role::Indices | Role::Rng | Role::Param(_) => Fill::Byte((dtype == DType::Bool).into()),
    }
}

/// Of at least `len` elements.
fn contents(mock: &Mock<'_>, (role, dtype, fill): (Role, DType, Fill), len: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed([Role::Q, Role::K, Role::V].iter().take_while(|it| **it != role).count() as u64);
    match (fill, role) {
        (Fill::Byte(byte), _) => vec![byte; len * dtype.size()],
        (Fill::Random, _) => {
            let mut period = Vec::new();
            (0..PERIOD.min(len)).for_each(|_| push_random(dtype, &mut rng, &mut period));
            period.repeat(len.div_ceil(PERIOD))
        }
        (_, Role::PageTable) => {
            let mut pages: Vec<_> = (0..len as i32).map(i32::to_ne_bytes).collect();
            rng.shuffle(&mut pages);
            pages.into_flattened()
        }
        (_, Role::KvLens) => (mock.sizes.kv_len as i32).to_ne_bytes().repeat(len),
        _ => attnsmith::alibi_slopes(len).into_iter().flat_map(f32::to_ne_bytes).collect(),
    }
}

/// Floats are near enough to N(0, 1). Power, and so the clock, depends on the values.
fn push_random(dtype: DType, rng: &mut Rng, bytes: &mut Vec<u8>) {
    match dtype {
        DType::Bool => bytes.push(rng.bool().into()),
        // Of either sign, from 1/8 to 2.
        DType::E4M3 => bytes.push(rng.u8(..) & 0x9f | 0x20),
        DType::E5M2 => bytes.push(rng.u8(..) & 0x8f | 0x30),
        _ => encode(dtype, 2.0 * (rng.f32() + rng.f32() + rng.f32()) - 3.0, bytes),
    }
}
