//! Reads and writes of arrays whose type is known only at run time.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use attn_spec::DType;
use attn_spec::steps::Array;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{E4M3, E5M2};

pub unsafe fn slice<'a, T>(address: usize, len: usize) -> &'a [T] {
    if len == 0 { &[] } else { std::slice::from_raw_parts(with_exposed_provenance(address), len) }
}

pub unsafe fn slice_mut<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    std::slice::from_raw_parts_mut(with_exposed_provenance_mut(address), len)
}

/// Widens as many floats as `to` holds.
pub unsafe fn read(dtype: DType, address: usize, to: &mut [f32]) {
    let len = to.len();
    match dtype {
        DType::F16 => slice::<f16>(address, len).convert_to_f32_slice(to),
        DType::Bf16 => slice::<bf16>(address, len).convert_to_f32_slice(to),
        DType::E4M3 => to.iter_mut().zip(slice::<E4M3>(address, len)).for_each(|(to, from)| *to = from.to_f32()),
        DType::E5M2 => to.iter_mut().zip(slice::<E5M2>(address, len)).for_each(|(to, from)| *to = from.to_f32()),
        _ => to.copy_from_slice(slice(address, len)),
    }
}

/// Rounds to the nearest.
pub unsafe fn write(dtype: DType, address: usize, from: &[f32]) {
    let len = from.len();
    match dtype {
        DType::F16 => slice_mut::<f16>(address, len).convert_from_f32_slice(from),
        DType::Bf16 => slice_mut::<bf16>(address, len).convert_from_f32_slice(from),
        DType::E4M3 => slice_mut(address, len).iter_mut().zip(from).for_each(|(to, &from)| *to = E4M3::from_f32(from)),
        DType::E5M2 => slice_mut(address, len).iter_mut().zip(from).for_each(|(to, &from)| *to = E5M2::from_f32(from)),
        _ => slice_mut(address, len).copy_from_slice(from),
    }
}

/// The first float of a row, if the step has the array.
pub unsafe fn float(array: &Array, row: usize, head: usize) -> Option<f32> {
    array.is_given().then(|| {
        let mut value = [0.0];
        read(array.dtype(), array.at(0, row, head), &mut value);
        value[0]
    })
}

/// An element of a table, if the step has it. A list has only column 0.
pub unsafe fn integer(array: &Array, row: usize, column: usize) -> Option<i64> {
    array.is_given().then(|| match array.dtype() {
        DType::I32 => slice::<i32>(array.at(0, row, 0), column + 1)[column].into(),
        _ => slice::<i64>(array.at(0, row, 0), column + 1)[column],
    })
}

/// Writes an element of a list of `i32`s, if the step has it.
pub unsafe fn set_integer(list: &Array, at: usize, value: i64) {
    if list.is_given() {
        slice_mut(list.at(0, at, 0), 1)[0] = value as i32;
    }
}

/// The page that holds a key of a sequence.
pub unsafe fn page_of(table: &Array, sequence: usize, key: usize, page_size: usize) -> usize {
    integer(table, sequence, key / page_size).map_or(sequence, |page| page as usize)
}
