//! Values for a program's parameters, checked against what its expressions do with them.

use attn_spec::ir::{Type, Var};
use attn_spec::limits::{MAX_PARAMS, MAX_RANK};
use attn_spec::{Arg, Builtin, ParamKind, Slot, did_you_mean};

use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::plan::Problem;
use crate::{Argument, Device, Inputs, Result};

impl Problem {
    /// One `Arg` a slot. The inputs must have the problem's features.
    pub(crate) fn bind_args<'a, D: Device>(
        &self,
        inputs: &Inputs<'a, D>,
        uses: &mut Uses<'a>,
    ) -> Result<[Arg; MAX_PARAMS]> {
        let declared = || self.program.slots.iter().filter(|slot| slot.builtin.is_none()).map(|slot| &*slot.param.name);
        if let Some((name, _)) = inputs.params.iter().find(|(name, _)| declared().all(|known| known != *name)) {
            fail!(Invalid, "unknown parameter `{name}`; {}", did_you_mean(name, &declared().collect::<Vec<_>>()));
        }
        let mut args = [Arg::default(); MAX_PARAMS];
        for (slot, arg) in self.program.slots.iter().zip(&mut args) {
            let name = &slot.param.name;
            *arg = match (slot.param.kind, self.value_of(slot, inputs)) {
                (ParamKind::Scalar(Type::Float), Some(Argument::F32(value))) => Arg::scalar(value.to_bits()),
                (ParamKind::Scalar(Type::Int), Some(Argument::I32(value))) => Arg::scalar(value.cast_unsigned()),
                (ParamKind::Scalar(Type::Bool), Some(Argument::Bool(value))) => Arg::scalar(value.into()),
                (ParamKind::Tensor { dtype, rank }, Some(Argument::Tensor(view))) if view.dtype() == dtype => {
                    uses.reads.push(view.owner);
                    self.tensor_arg(slot, rank, &view.geometry)?
                }
                (kind, None) => fail!(Invalid, "parameter `{name}` has no value; pass {}", describe(kind)),
                (kind, Some(given)) => fail!(Invalid, "parameter `{name}` is {given:?}; pass {}", describe(kind)),
            };
        }
        let shape = &self.shape;
        // Where the lengths are in index arrays, `check_indices` covers those axes.
        let q_len = if shape.is_ragged() { 0 } else { shape.q_len };
        let kv_len = if shape.hides_kv_len() { 0 } else { shape.kv_len };
        self.require_extents(&args, q_len, kv_len)?;
        Ok(args)
    }

    /// Refuses a tensor that is indexed by a coordinate and doesn't fit its range, which clamping would hide.
    pub(crate) fn require_extents(&self, args: &[Arg], q_len: usize, kv_len: usize) -> Result<()> {
        for &(slot, axis, var) in &self.coordinate_axes {
            let (needed, what, varies) = match var {
                Var::Batch => (self.shape.batch, "batch", false),
                Var::Head => (self.shape.q_heads, "q_heads", false),
                Var::QIdx => (q_len, "q_len", self.shape.is_ragged()),
                Var::QPos if !self.shape.hides_kv_len() => (self.position_count(), "the last q_pos + 1", false),
                Var::KvPos => (kv_len, "kv_len", self.shape.hides_kv_len()),
                _ => continue,
            };
            let (len, slot) = (args[slot].last[axis] as usize + 1, &self.program.slots[slot]);
            let may_be_longer = slot.builtin.is_none() || varies;
            ensure!(
                len == 1 || len == needed || (may_be_longer && len > needed),
                "`{}` has length {len} on its `{}` axis, but {what} is {needed}; make it {needed}, or 1 to broadcast",
                slot.param.name,
                var.name()
            );
        }
        Ok(())
    }

    /// One more than the last query's position in a sequence that uses all its keys.
    fn position_count(&self) -> usize {
        let (q_len, kv_len) = (self.shape.q_len as i32, self.shape.kv_len as i32);
        (self.align.first(q_len, kv_len) + q_len).max(0) as usize
    }

    fn value_of<'a, D: Device>(&self, slot: &Slot, inputs: &Inputs<'a, D>) -> Option<Argument<'a, D>> {
        let window = |keys: Option<usize>| keys.map(|keys| Argument::I32(keys.try_into().unwrap_or(i32::MAX)));
        match slot.builtin {
            Some(Builtin::WindowLeft) => window(self.window_left),
            Some(Builtin::WindowRight) => window(self.window_right),
            Some(Builtin::Softcap) => self.softcap.map(Argument::F32),
            Some(Builtin::AlibiSlopes) => inputs.alibi_slopes.map(Argument::Tensor),
            Some(Builtin::KeyPadding) => inputs.key_padding.map(Argument::Tensor),
            Some(Builtin::Mask) => inputs.mask.map(Argument::Tensor),
            Some(Builtin::TreeMask) => inputs.tree_mask.map(Argument::Tensor),
            None => inputs.params.iter().find(|(name, _)| *name == slot.param.name).map(|(_, value)| value.clone()),
        }
    }

    fn tensor_arg(&self, slot: &Slot, rank: usize, tensor: &Geometry) -> Result<Arg> {
        let (name, shape) = (&slot.param.name, tensor.shape());
        let right_aligned = slot.builtin == Some(Builtin::Mask);
        ensure!(right_aligned || shape.len() == rank, "`{name}` has shape {shape:?}, but it must have {rank} axes");
        ensure!(
            shape.iter().all(|&len| len <= i32::MAX as usize),
            "`{name}` has shape {shape:?}, but an axis must be short enough for an i32 index"
        );
        let no_scores = self.shape.batch == 0 || self.shape.q_len == 0 || self.shape.kv_len == 0;
        ensure!(no_scores || !tensor.is_empty(), "`{name}` has shape {shape:?}, so there is no element to read");
        let mut arg = Arg { bits: tensor.address as u64, strides: [0; MAX_RANK], last: [0; MAX_RANK] };
        for (axis, &len) in shape.iter().enumerate() {
            arg.strides[rank - shape.len() + axis] = tensor.step(axis) as i64;
            arg.last[rank - shape.len() + axis] = len.saturating_sub(1) as i32;
        }
        Ok(arg)
    }
}

fn describe(kind: ParamKind) -> String {
    match kind {
        ParamKind::Scalar(ty) => format!("one {}", ty.name()),
        ParamKind::Tensor { dtype, rank } => format!("a tensor of {dtype} with {rank} axes"),
    }
}
