//! Chooses the kernels for a problem. Lengths play no part, so one warm-up serves them all.

use attn_npu::Launcher;
use attn_spec::{Implementation, Key, npu};

use super::loader::Origin;
use super::scratch::Scratch;
use super::{Card, Npu};
use crate::device::Selection;
use crate::plan::Problem;
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// What a run launches.
pub struct Kernels {
    pub(super) card: &'static Card,
    pub(super) attend: Launcher,
    pub(super) finish: Launcher,
    pub(super) scratch: Scratch,
    /// See [`npu::gathers`].
    pub(super) gathers: Vec<(usize, Vec<usize>)>,
}

pub fn select(device: &Npu, table: &Table, problem: &Problem) -> Result<Selection<Kernels>> {
    let (card, key) = (device.card, &problem.key);
    let lacking = [
        ("`return_probs`", problem.return_probs),
        ("`key_mass`", problem.key_mass.is_some()),
        ("`mask_gradient`", problem.mask_gradient),
        ("`invariant` in the backward pass", problem.invariant && key.backward),
        ("the implementation `reference`", problem.implementation == Implementation::Reference),
    ];
    let lacking =
        lacking.iter().find(|(_, is_asked)| *is_asked).map(|(name, _)| format!("it has no kernel with {name}"));
    if let Some(reason) = npu::obstacle(key).or(lacking) {
        return Err(refusal(key, &reason));
    }
    let module = card.module(origin(card, table, key)?)?;
    let scratch = Scratch::new(problem, module.launch, card.cube_cores)?;
    let (attend, finish, workspace_bytes) = (module.launcher("attend")?, module.launcher("finish")?, scratch.bytes);
    let kernels = Kernels { card, attend, finish, scratch, gathers: npu::gathers(&problem.program) };
    Ok(Selection { name: module.name.clone(), fallback: None, workspace_bytes, kernels })
}

pub fn refusal(key: &Key, reason: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the NPU can't serve `{key}`: {reason}"))
}

#[cfg(not(feature = "jit"))]
fn origin(_: &Card, table: &Table, key: &Key) -> Result<Origin> {
    let (own, row) = table.find(key).ok_or_else(|| table.miss(key))?;
    let too_large = || refusal(own, "no tiling of these dims and expressions fits its cores");
    row.npu.first().map(|embedded| Origin::Table(embedded)).ok_or_else(too_large)
}

/// A row with spare channels has smaller tiles, so it is taken only if it saves a compilation.
#[cfg(feature = "jit")]
fn origin(card: &Card, table: &Table, key: &Key) -> Result<Origin> {
    use attn_codegen::npu::rounded;
    let row = table.find(key).and_then(|(own, row)| Some((own, *row.npu.first()?)));
    let row = row.filter(|(own, embedded)| rounded(own) == rounded(key) || card.prebuilt(embedded).is_some());
    Ok(row.map_or_else(|| Origin::Generator(Some(rounded(key))), |(_, embedded)| Origin::Table(embedded)))
}
