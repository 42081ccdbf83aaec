//! The custom op, and what it does on every device.

use std::sync::{Arc, LazyLock, OnceLock};

use attnsmith::{DType, Device, Element, Inputs, Kernels, Options, Outputs, Plan, View, ViewMut};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor, bail};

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
        }
    }
}

/// candle's storage on one kind of device.
pub trait Memory {
    type Device: Device;
    type Storage;
    /// Held while work on a storage is enqueued.
    type Guard<'a>
    where
        Self: 'a;

    fn device(&self) -> &Self::Device;
    fn unwrap(storage: &Storage) -> Option<&Self::Storage>;
    fn wrap(storage: Self::Storage) -> Storage;
    /// The whole of a storage, as one axis.
    fn read<'a>(&'a self, name: &str, storage: &'a Self::Storage) -> Result<(View<'a, Self::Device>, Self::Guard<'a>)>;
    /// Storage of a float type.
    fn allocate(&self, dtype: DType, len: usize) -> Result<Self::Storage>;
    /// What `allocate` gave, in row-major order.
    fn write<'a>(storage: &'a mut Self::Storage, shape: &[usize]) -> attnsmith::Result<ViewMut<'a, Self::Device>>;
    /// Runs a plan with a workspace.
    fn run(
        &self,
        plan: &Plan<Self::Device>,
        inputs: &Inputs<'_, Self::Device>,
        outputs: Outputs<'_, Self::Device>,
    ) -> Result<()>;
}

/// One call. candle's trait has three inputs and one output, so this carries the rest.
pub struct Op {
    pub options: Options,
    pub tensors: Vec<(Role, Tensor)>,
    /// Receives the LSE.
    pub lse: Option<Arc<OnceLock<Tensor>>>,
}

impl CustomOp3 for Op {
    fn name(&self) -> &'static str {
        "attnsmith"
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.forward(&crate::cpu::Host::default(), [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &candle_core::CudaStorage,
        q_layout: &Layout,
        k: &candle_core::CudaStorage,
        k_layout: &Layout,
        v: &candle_core::CudaStorage,
        v_layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        self.forward(&crate::cuda::Gpu::new(&q.device)?, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }
}

impl Op {
    fn forward<M: Memory>(&self, memory: &M, [q, k, v]: [(&M::Storage, &Layout); 3]) -> Result<(M::Storage, Shape)> {
        static KERNELS: LazyLock<Kernels> = LazyLock::new(Kernels::builtin);
        let locked: Vec<_> = self.tensors.iter().map(|(role, tensor)| (*role, tensor.storage_and_layout())).collect();
        let mut guards = Vec::new();
        let mut view = |name: &str, (storage, layout): (_, &Layout)| {
            let (whole, guard) = memory.read(name, storage)?;
            guards.push(guard);
            // An empty tensor's offset may lie past the end.
            let offset = if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() };
            whole.restride(offset, layout.dims(), layout.stride()).map_err(|error| named(name, error))
        };
        let q = view("q", q)?;
        let mut inputs = Inputs::new(q, view("k", k)?, view("v", v)?);
        let mut q_offsets = None;
        for (role, (storage, layout)) in &locked {
            let Some(storage) = M::unwrap(storage) else { bail!("`{}` is on another device than `q`", role.name()) };
            let view = view(role.name(), (storage, layout))?;
            inputs = match role {
                Role::Mask => inputs.mask(view),
                Role::KeyPadding => inputs.key_padding(typed(*role, view)?),
                Role::QOffsets => {
                    q_offsets = Some(typed(*role, view)?);
                    inputs
                }
                Role::KvOffsets => {
                    inputs.offsets(q_offsets.expect("they are added in this order"), typed(*role, view)?)
                }
                Role::KvLens => inputs.kv_lens(typed(*role, view)?),
                Role::Sinks => inputs.sinks(typed(*role, view)?),
                Role::AlibiSlopes => inputs.alibi_slopes(typed(*role, view)?),
            };
        }

        let plan = KERNELS.plan(memory.device(), &self.options, &inputs).map_err(Error::wrap)?;
        let (out_shape, lse_shape) = (Shape::from(plan.out_shape()), Shape::from(plan.lse_shape()));
        let mut out = memory.allocate(q.dtype(), out_shape.elem_count())?;
        let mut lse = self.lse.as_ref().map(|_| memory.allocate(DType::F32, lse_shape.elem_count())).transpose()?;
        let mut outputs = Outputs::new(M::write(&mut out, out_shape.dims()).map_err(Error::wrap)?);
        if let Some(lse) = &mut lse {
            outputs = outputs.lse(M::write(lse, lse_shape.dims()).and_then(ViewMut::typed).map_err(Error::wrap)?);
        }
        memory.run(&plan, &inputs, outputs)?;
        if let (Some(receiver), Some(lse)) = (&self.lse, lse) {
            receiver.get_or_init(|| Tensor::from_storage(M::wrap(lse), lse_shape, BackpropOp::none(), false));
        }
        Ok((out, out_shape))
    }
}

/// The error for a type that no kernel reads.
pub fn unsupported(name: &str, dtype: candle_core::DType) -> Error {
    Error::msg(format!(
        "`{name}` is {}, but attnsmith takes f32, f16, bf16, u32, i32 and u8; convert it",
        dtype.as_str()
    ))
}

fn typed<D, T: Element>(role: Role, view: View<'_, D>) -> Result<View<'_, D, T>> {
    let needed = match T::DTYPE {
        DType::Bool => "u8",
        DType::I32 => "u32 or i32",
        _ => "of a float type",
    };
    view.typed().map_err(|_| Error::msg(format!("`{}` must be {needed}", role.name())))
}

fn named(name: &str, error: attnsmith::Error) -> Error {
    Error::msg(format!("`{name}`: {error}"))
}
