//! Pages, lengths, offsets and indices that are out of range.
//!
//! `check_indices` must name the element. A CPU must refuse the run and write nothing. Any other device must set the
//! fault's bit in the status word, and write only its outputs.

use std::any::Any;

use anyhow::{Context, Result, bail, ensure};
use attn_spec::status::{BAD_INDEX, BAD_LENGTH, BAD_OFFSET, BAD_PAGE};
use attnsmith::{Cpu, DType, Device, ErrorKind, QkQuant};

use super::{Check, bf16_128, f16_64, mla};
use crate::case::Case;
use crate::data::Data;
use crate::destination::{Destination, Planned};
use crate::features::Scales;
use crate::rig::is_kind;
use crate::staged::Staged;
use crate::{Rig, Target};

#[derive(Clone, Copy, Debug)]
enum Array {
    Pages,
    Lengths,
    Offsets,
    Indices,
}

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let paged = bf16_128().causal().heads(4, 2).paged(16);
    let (decoding, mixed) = (paged.dense(2, 1, 100), paged.heads(2, 1).ragged(&[(1, 40), (130, 150), (2, 33)]));
    let int8 = bf16_128().causal().paged(16).int8(QkQuant::PerThread, DType::F16).ragged(&[(3, 40), (70, 100)]);
    let subjects = [
        ("tiny_decode", decoding.clone()),
        ("mixed", mixed),
        ("split", paged.dense(2, 1, 2100)),
        ("contiguous_decode", f16_64().dense(2, 1, 100).kv_lens(&[90, 100])),
        ("contiguous_prefill", f16_64().ragged(&[(3, 40), (130, 100)]).kv_lens(&[40, 100])),
        ("f32", Case::new(DType::F32, 64).causal().paged(16).ragged(&[(3, 40), (2, 50)])),
        ("e4m3", decoding.fp8(DType::E4M3, Scales::One)),
        ("key_mass", Case { key_mass: Some(2), ..paged.dense(2, 3, 100) }),
        ("latent", mla().paged(64).ragged(&[(1, 70), (2, 100)])),
        ("sparse", decoding.sparse(100, 1)),
        ("sparse_blocks", f16_64().sparse(4, 16).dense(2, 3, 100).kv_lens(&[90, 50])),
        ("sparse_latent", mla().paged(64).sparse(100, 1).ragged(&[(2, 70), (1, 100)])),
        ("int8", int8),
    ];
    let check = |(name, case): (&str, Case)| {
        Check::new(format!("bad::{name}"), move |rig| each_fault(rig, &case)).quick_if(name == "mixed")
    };
    subjects.map(check).into()
}

fn each_fault<D: Device>(rig: &Rig<D>, case: &Case) -> Result<()> {
    for array in [Array::Pages, Array::Lengths, Array::Offsets, Array::Indices] {
        for bad in [None, Some(i32::MAX), Some(-2), Some(i32::MIN)] {
            let mut data = Data::new(case);
            let Some((name, element, too_large)) = locate(case, &mut data, array) else { continue };
            *element = bad.map_or(too_large as f32, |bad| bad as f32);
            let (value, bit) = (*element as i32, [BAD_PAGE, BAD_LENGTH, BAD_OFFSET, BAD_INDEX][array as usize]);
            for target in &rig.targets {
                require_report(rig, target, (case, &data), &name, bit)
                    .with_context(|| format!("with {name} = {value}"))?;
            }
        }
    }
    Ok(())
}

/// An element of the second sequence: its name, its place, and the least value that is too large for it.
fn locate<'a>(case: &Case, data: &'a mut Data, array: Array) -> Option<(String, &'a mut f32, usize)> {
    let (q_len, kv_len) = (case.lens[1].0, data.sequences[1].keys.len());
    match array {
        Array::Pages => data.page_table.as_mut().map(|table| {
            let at = table.entries.dim() + 1;
            ("page_table[1, 1]".to_owned(), &mut table.entries.values[at], table.pages)
        }),
        Array::Lengths => {
            let entries = data.page_table.as_ref().map(|table| table.entries.dim());
            let room = case.pages.zip(entries).map_or(case.lens[1].1, |(pages, entries)| pages.size * entries);
            data.kv_lens.as_mut().map(|lens| ("kv_lens[1]".to_owned(), &mut lens.values[1], room + 1))
        }
        Array::Offsets => {
            data.offsets.as_mut().map(|[q, _]| ("q_offsets[2]".to_owned(), &mut q.values[2], data.q.shape[0] + 1))
        }
        Array::Indices => data.lists.as_mut().zip(case.sparse).map(|(lists, sparse)| {
            let (row, name) = match case.is_ragged() {
                true => (case.lens[0].0, format!("indices[{}, 2]", case.lens[0].0)),
                false => (q_len, "indices[1, 0, 2]".to_owned()),
            };
            (name, &mut lists.indices.values[row * sparse.top_k + 2], kv_len.div_ceil(sparse.block))
        }),
    }
}

fn require_report<D: Device>(
    rig: &Rig<D>,
    target: &Target<D>,
    (case, data): (&Case, &Data),
    element: &str,
    bit: i32,
) -> Result<()> {
    let (device, staged) = (&target.device, Staged::new(&target.device, case, data)?);
    let planned = rig.plan(target, case, data, &staged)?;
    let Planned::Forward(plan) = &planned else { bail!("only the forward pass has a status word") };
    let refusal = plan.check_indices(device, &staged.inputs()?).err().context("`check_indices` found nothing")?;
    ensure!(refusal.to_string().starts_with(element), "`check_indices` says: {refusal}");
    if !(device as &dyn Any).is::<Cpu>() {
        return rig.run(target, case, data, |written| {
            ensure!(written.status & bit != 0, "the status word gained {:#x}, without bit {bit:#x}", written.status);
            Ok(())
        });
    }
    let mut destination = Destination::new(device, case, data, &planned)?;
    let before = destination.bytes()?;
    let refusal = destination.run(device, &planned, &staged).err().context("the run was not refused")?;
    ensure!(is_kind(&refusal, ErrorKind::Invalid) && refusal.to_string().starts_with(element), refusal);
    ensure!(destination.bytes()? == before, "the refused run wrote to its outputs");
    Ok(())
}
