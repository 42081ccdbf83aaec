//! The forward and the backward pass over candle's tensors, on every device.

use std::sync::LazyLock;

use attnsmith::{DType, Element, Gradients, Inputs, Kernels, Options, Outputs, Saved, View};
use candle_core::{Device, Error, Result, Storage, Tensor, bail};

use crate::memory::{Fresh, Memory};

static KERNELS: LazyLock<Kernels> = LazyLock::new(Kernels::builtin);

/// What a tensor other than Q, K and V is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Mask,
    KeyPadding,
    QOffsets,
    KvOffsets,
    KvLens,
    Sinks,
    AlibiSlopes,
    Rng,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mask => "mask",
            Self::KeyPadding => "key_padding",
            Self::QOffsets => "q_offsets",
            Self::KvOffsets => "kv_offsets",
            Self::KvLens => "kv_lens",
            Self::Sinks => "sinks",
            Self::AlibiSlopes => "alibi_slopes",
            Self::Rng => "rng",
        }
    }
}

/// One call. Its tensors are on one device.
pub struct Call {
    pub options: Options,
    pub qkv: [Tensor; 3],
    pub tensors: Vec<(Role, Tensor)>,
}

/// The forward pass's results, and their gradients.
pub struct Upstream<'a> {
    pub out: &'a Tensor,
    pub lse: &'a Tensor,
    pub grad_out: Tensor,
    pub grad_lse: Option<Tensor>,
}

/// The gradients of Q, K and V, and in f32 those of the sinks and of the mask, if they are learnt.
pub type Downstream = ([Tensor; 3], [Option<Tensor>; 2]);

/// Calls a method with the `Memory` of the call's device.
macro_rules! on_device {
    ($call:ident.$method:ident($argument:expr)) => {
        match $call.qkv[0].device() {
            Device::Cpu => $call.$method(&crate::cpu::Host::default(), $argument),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => $call.$method(&crate::cuda::Gpu::new(device)?, $argument),
            other => bail!("`q` is on {other:?}, but attn-candle serves the CPU and, with its `cuda` feature, CUDA"),
        }
    };
}

impl Call {
    /// The tensor with this role, if autograd follows it.
    pub fn learnt(&self, role: Role) -> Option<&Tensor> {
        let (_, tensor) = self.tensors.iter().find(|(known, _)| *known == role)?;
        (tensor.track_op() && tensor.dtype().is_float()).then_some(tensor)
    }

    /// The output, and the LSE if it is wanted.
    pub fn forward(&self, with_lse: bool) -> Result<(Fresh<Storage>, Option<Tensor>)> {
        on_device!(self.forward_in(with_lse))
    }

    pub fn backward(&self, upstream: &Upstream<'_>) -> Result<Downstream> {
        on_device!(self.backward_in(upstream))
    }

    fn forward_in<M: Memory>(&self, memory: &M, with_lse: bool) -> Result<(Fresh<Storage>, Option<Tensor>)> {
        self.with_views(memory, &[], |inputs, dtype, _| {
            let plan = KERNELS.plan(memory.device(), &self.options, inputs).map_err(Error::wrap)?;
            let mut out = Fresh::new(memory, dtype, plan.out_shape())?;
            let mut lse = with_lse.then(|| Fresh::new(memory, DType::F32, plan.lse_shape())).transpose()?;
            memory.with_workspace(plan.workspace_bytes(), |workspace| {
                let mut outputs = Outputs::new(out.view::<M>()?);
                if let Some(lse) = &mut lse {
                    outputs = outputs.lse(lse.view::<M>()?.typed()?);
                }
                plan.run(memory.device(), inputs, outputs, workspace)
            })?;
            Ok((out.wrap::<M>(), lse.map(|lse| lse.wrap::<M>().into_tensor())))
        })
    }

    fn backward_in<M: Memory>(&self, memory: &M, upstream: &Upstream<'_>) -> Result<Downstream> {
        let mut results = vec![("out", upstream.out), ("lse", upstream.lse), ("grad_out", &upstream.grad_out)];
        results.extend(upstream.grad_lse.as_ref().map(|gradient| ("grad_lse", gradient)));
        self.with_views(memory, &results, |inputs, dtype, results| {
            let options = self.options.clone().mask_gradient(self.learnt(Role::Mask).is_some());
            let plan = KERNELS.plan_backward(memory.device(), &options, inputs).map_err(Error::wrap)?;
            let [q, k, v] = self.qkv.each_ref().map(|tensor| Fresh::new(memory, dtype, tensor.dims()));
            let [sinks, mask] = [Role::Sinks, Role::Mask]
                .map(|role| self.learnt(role).map(|tensor| Fresh::new(memory, DType::F32, tensor.dims())).transpose());
            let (mut q, mut k, mut v, mut sinks, mut mask) = (q?, k?, v?, sinks?, mask?);
            memory.with_workspace(plan.workspace_bytes(), |workspace| {
                let mut saved = Saved::new(results[0], results[1].typed()?, results[2]);
                if let Some(gradient) = results.get(3) {
                    saved = saved.grad_lse(gradient.typed()?);
                }
                let mut gradients = Gradients::new(q.view::<M>()?, k.view::<M>()?, v.view::<M>()?);
                if let Some(sinks) = &mut sinks {
                    gradients = gradients.sinks(sinks.view::<M>()?.typed()?);
                }
                if let Some(mask) = &mut mask {
                    gradients = gradients.mask(mask.view::<M>()?.typed()?);
                }
                plan.run(memory.device(), inputs, &saved, gradients, workspace)
            })?;
            let tensor = |gradient: Fresh<M::Storage>| gradient.wrap::<M>().into_tensor();
            Ok(([q, k, v].map(tensor), [sinks, mask].map(|gradient| gradient.map(tensor))))
        })
    }

    /// Gives `work` the inputs, Q's type, and a view of each of `more`.
    fn with_views<M: Memory, T>(
        &self,
        memory: &M,
        more: &[(&str, &Tensor)],
        work: impl FnOnce(&Inputs<'_, M::Device>, DType, &[View<'_, M::Device>]) -> Result<T>,
    ) -> Result<T> {
        let roles = self.tensors.iter().map(|(role, tensor)| (role.name(), tensor));
        let named = ["q", "k", "v"].into_iter().zip(&self.qkv).chain(roles).chain(more.iter().copied());
        let locked: Vec<_> = named.map(|(name, tensor)| (name, tensor.storage_and_layout())).collect();
        let (mut views, mut guards) = (Vec::new(), Vec::new());
        for (name, (storage, layout)) in &locked {
            let Some(storage) = M::unwrap(storage) else { bail!("`{name}` is on another device than `q`") };
            let (whole, guard) = memory.read(name, storage)?;
            guards.push(guard);
            // An empty tensor's offset may lie past the end.
            let offset = if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() };
            let view = whole.restride(offset, layout.dims(), layout.stride());
            views.push(view.map_err(|error| Error::msg(format!("`{name}`: {error}")))?);
        }
        let (mut inputs, mut q_offsets) = (Inputs::new(views[0], views[1], views[2]), None);
        for (&(role, _), &view) in self.tensors.iter().zip(&views[3..]) {
            inputs = match role {
                Role::Mask => inputs.mask(view),
                Role::KeyPadding => inputs.key_padding(typed(role, view)?),
                Role::QOffsets => {
                    q_offsets = Some(typed(role, view)?);
                    inputs
                }
                Role::KvOffsets => inputs.offsets(q_offsets.expect("they are added in this order"), typed(role, view)?),
                Role::KvLens => inputs.kv_lens(typed(role, view)?),
                Role::Sinks => inputs.sinks(typed(role, view)?),
                Role::AlibiSlopes => inputs.alibi_slopes(typed(role, view)?),
                Role::Rng => inputs.rng(typed(role, view)?),
            };
        }
        work(&inputs, views[0].dtype(), &views[3 + self.tensors.len()..])
    }
}

fn typed<D, T: Element>(role: Role, view: View<'_, D>) -> Result<View<'_, D, T>> {
    let needed = match T::DTYPE {
        DType::Bool => "u8",
        DType::I32 => "u32 or i32",
        DType::I64 => "i64",
        _ => "of a float type",
    };
    view.typed().map_err(|_| Error::msg(format!("`{}` must be {needed}", role.name())))
}
