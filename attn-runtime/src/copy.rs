//! Strided copies within a device.

use crate::device::Uses;
use crate::error::ensure;
use crate::geometry::Geometry;
use crate::{Device, Result, View, ViewMut};

/// Copies between two tensors of one shape and type. Each contiguous piece is one transfer.
pub fn copy_tensor<D: Device, T>(device: &D, from: View<'_, D, T>, to: ViewMut<'_, D, T>) -> Result<()> {
    let whole = (from.geometry, to.geometry);
    // SAFETY: each view contains itself.
    unsafe { copy_parts(device, from, to, &[whole]) }
}

/// Copies each pair's first tensor to its second.
///
/// # Safety
/// The first of each pair must be part of `from`, and the second part of `to`. No two of the seconds may overlap.
pub(crate) unsafe fn copy_parts<D: Device, T>(
    device: &D,
    from: View<'_, D, T>,
    to: ViewMut<'_, D, T>,
    parts: &[(Geometry, Geometry)],
) -> Result<()> {
    let mut pieces = Vec::new();
    for (from, to) in parts {
        ensure!(
            from.shape() == to.shape() && from.dtype == to.dtype,
            "can't copy {} {:?} to {} {:?}",
            from.dtype,
            from.shape(),
            to.dtype,
            to.shape()
        );
        if !from.is_empty() {
            add_pieces(from, to, &mut pieces);
        }
    }
    let mut uses = Uses::default();
    uses.reads.push(from.owner);
    uses.writes.push(to.owner);
    // SAFETY: every piece lies in the two borrowed views, and a `ViewMut` shares no element with a `View`.
    unsafe { device.copy(&pieces, uses) }
}

fn add_pieces(from: &Geometry, to: &Geometry, pieces: &mut Vec<(usize, usize, usize)>) {
    let (shape, size) = (from.shape(), from.dtype.size());
    let (mut outer_axes, mut run) = (shape.len(), 1);
    while let Some(axis) = outer_axes.checked_sub(1)
        && (shape[axis] == 1 || (from.step(axis) == run && to.step(axis) == run))
    {
        (outer_axes, run) = (axis, run * shape[axis]);
    }
    for piece in 0..shape[..outer_axes].iter().product() {
        let (mut rest, mut source, mut target) = (piece, from.address, to.address);
        for axis in (0..outer_axes).rev() {
            source += rest % shape[axis] * from.step(axis) * size;
            target += rest % shape[axis] * to.step(axis) * size;
            rest /= shape[axis];
        }
        pieces.push((source, target, run * size));
    }
}
