//! Attention kernels for GPUs, CPUs and NPUs, generated from short specs.
//!
//! A call has two steps. [`Kernels::plan`] validates it, selects its kernels and sizes its workspace, once for a set
//! of shapes. [`Plan::run`] enqueues the work, without allocating or waiting for a GPU.
//!
//! ```
//! use attnsmith::{Cpu, Inputs, Kernels, Options, Outputs, View, ViewMut, Workspace};
//!
//! let (cpu, shape) = (Cpu::new(), [1, 1, 2, 64]); // [batch, heads, len, dim]
//! let (zeros, values, mut out) = ([0f32; 128], [[1f32; 64], [3.0; 64]].concat(), [0f32; 128]);
//! let inputs = Inputs::new(View::new(&zeros, &shape)?, View::new(&zeros, &shape)?, View::new(&values, &shape)?);
//!
//! let plan = Kernels::builtin().plan(&cpu, &Options::new().causal(true), &inputs)?;
//! let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;
//! plan.run(&cpu, &inputs, Outputs::new(ViewMut::new(&mut out, &shape)?), &mut workspace)?;
//! assert_eq!([out[0], out[64]], [1.0, 2.0]);
//! # Ok::<(), attnsmith::Error>(())
//! ```
//!
//! [`specs`] has a typed wrapper for each shipped spec. [`attention!`] and [`include_spec!`] generate the kernels
//! and the wrapper of your own score or mask.
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `hdim64`, `hdim128` (default), `hdim96`, `hdim192`, `hdim256`, `hdim512`, `hdim1024` | The shipped specs' kernels for that head dim. A CPU serves any dim without them, more slowly |
//! | `backward`, `quant`, `mla`, `sparse` | The shipped specs' kernels for gradients and dropout, 8-bit attention, latent caches and sparse lists. A CPU serves those without them |
//! | `cuda` | NVIDIA GPUs. Building needs no toolkit |
//! | `sycl` | Intel GPUs. Without DPC++ it still builds, and opening the device says what to install |
//! | `npu` | Ascend NPUs. Without CANN it still builds, and opening the device says what to install |
//! | `jit` | The generator at run time, for GPU calls that are outside the key table |

// Generated code names this crate as its users do.
extern crate self as attnsmith;

mod kernels;

#[cfg(feature = "npu")]
pub use attn_runtime::Npu;
pub use attn_runtime::Packing;
#[cfg(feature = "sycl")]
pub use attn_runtime::Sycl;
pub use attn_runtime::table::KernelSet;
pub use attn_runtime::{
    Argument, BackwardPlan, Cpu, Device, E4M3, E5M2, Element, Error, ErrorKind, Gradients, Inputs, Options, Outputs,
    Plan, Result, Saved, Tensor, Untyped, View, ViewMut, Workspace, alibi_slopes, check_status,
};
#[cfg(feature = "cuda")]
pub use attn_runtime::{Cuda, cudarc};
pub use attn_spec::{Align, DType, Implementation, Layout, PvAccum, QkQuant, UnknownName};
pub use half::{bf16, f16};
pub use kernels::Kernels;

/// Ready-made KV caches, for programs that don't keep their own.
///
/// ```
/// use attnsmith::cache::{CacheShape, Capacity, PagedCache};
/// use attnsmith::steps::Append;
/// use attnsmith::{Cpu, DType, Kernels, View};
///
/// let steps = Kernels::builtin().steps(&Cpu::new())?;
/// let mut cache = PagedCache::new(&steps, CacheShape::new(1, 1, 1, DType::F32), Capacity::new(8, 2))?;
/// let sequence = cache.create();
/// cache.extend(&[(sequence, 3)])?;
/// let new = View::new(&[1f32, 2.0, 3.0], &[3, 1, 1])?;
/// steps.run(Append::new(new, new, cache.destination(0, 3)?.0))?;
///
/// cache.truncate(sequence, 2)?; // The last token was a draft, and is rejected.
/// let [k, _] = cache.restore(0, sequence, DType::F32)?;
/// assert_eq!(k.typed::<f32>()?.to_vec()?, [1.0, 2.0]);
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[doc(inline)]
pub use attn_runtime::cache;
/// What an inference engine does around attention: fill a cache, turn Q and K, merge partial results, and more.
///
/// ```
/// use attnsmith::steps::{PackedWeights, Project, WeightFormat};
/// use attnsmith::{Cpu, Kernels, View, ViewMut};
///
/// let (cpu, mut out) = (Cpu::new(), [0f32]);
/// let steps = Kernels::builtin().steps(&cpu)?;
/// let weights = PackedWeights::new(&cpu, &[0.5; 32], [1, 32], WeightFormat::Int4(32))?;
/// steps.run(Project::new(View::new(&[1f32; 32], &[1, 32])?, weights.view(), ViewMut::new(&mut out, &[1, 1])?))?;
/// assert_eq!(out, [16.0]);
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[doc(inline)]
pub use attn_runtime::steps;

/// Generates a module with the kernels and the typed wrapper of the spec that is written in it.
///
/// ```
/// use attnsmith::{Cpu, View};
///
/// attnsmith::attention! {
///     name: dilated,
///     dtype: f32,
///     head_dim: 1,
///     causal: true,
///     params: { step: i32 },
///     mask: (q_pos - kv_pos) % step == 0,
/// }
///
/// # fn main() -> attnsmith::Result<()> {
/// let (zeros, v) = (View::new(&[0.0; 4], &[1, 1, 4, 1])?, View::new(&[1.0, 2.0, 5.0, 8.0], &[1, 1, 4, 1])?);
/// let inputs = dilated::Inputs { q: zeros, k: zeros, v, step: 2 };
/// let out = dilated::forward(&Cpu::new(), &dilated::options(), &inputs)?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 3.0, 5.0]);
/// # Ok(())
/// # }
/// ```
///
/// | Field | Value |
/// | --- | --- |
/// | `name` | The module's name |
/// | `dtype` | `f32`, `f16` or `bf16`, or a list |
/// | `head_dim`, `v_dim` | 1 to 1024. `head_dim` may be a list, and `v_dim` equals it unless given |
/// | `layout` | `BNSD` (default), `BSND` or `TND` |
/// | `gqa` | `true` (default), `false`, or the number of query heads to a key head |
/// | `causal`, `alibi`, `sinks`, `kv_lens` | `false` (default), `true`, or `[false, true]` for the caller's choice |
/// | `window_left`, `window_right`, `softcap` | The same, with the value given in the options; or a fixed number |
/// | `mask_mode` | `none` (default), `key_padding`, `boolean`, `additive`, `key_padding + boolean`, ..., or a list |
/// | `true_hides` | `true` if true in a boolean mask hides a key |
/// | `paged`, `sparse`, `tree_mask`, `dropout` | As `causal` |
/// | `latent`, `backward` | `true` if the values are the keys' first channels; `true` for gradients too |
/// | `kv_dtype` | `same` (default), `e4m3` or `e5m2`, or a list |
/// | `qk_quant`, `pv_dtype`, `pv_accum` | For 8-bit attention: `per_block`, `per_warp` or `per_thread`; `f16` or `e4m3`; `two_level` or `single`; or lists |
/// | `params` | Your own scalars and tensors, as in `{ width: i32, bias: [[f32]] }` |
/// | `score`, `mask` | Expressions over those and `score`, `batch`, `head`, `q_idx`, `q_pos`, `kv_pos`, `q_len`, `kv_len` |
///
/// The module has the items that those in [`specs`] have, and `KERNELS` for [`Kernels::with`].
pub use attn_macros::attention;
/// As [`attention!`], for a spec in a TOML file. The path starts at the package's root.
///
/// ```
/// attnsmith::include_spec!("specs/mistral.toml");
///
/// # fn main() {
/// let options = mistral::options().window_left(4095);
/// let kernels = attnsmith::Kernels::builtin().with(mistral::KERNELS);
/// # }
/// ```
pub use attn_macros::include_spec;

/// Typed wrappers of the shipped specs. Their kernels are those of [`Kernels::builtin`].
pub mod specs {
    include!(concat!(env!("OUT_DIR"), "/specs.rs"));
}

#[cfg(doctest)]
#[doc = include_str!("../docs/custom-variants.md")]
struct CustomVariantsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct RustPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/serving.md")]
struct ServingPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/latent.md")]
struct LatentPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct TrainingPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/quantised.md")]
struct QuantisedPage;

/// For generated code and attnsmith's own tools. It changes without notice.
#[doc(hidden)]
pub mod __private {
    pub use {attn_runtime as runtime, attn_spec as spec};

    pub use crate::__if_cuda as if_cuda;

    include!(concat!(env!("OUT_DIR"), "/cpu_loops.rs"));
    include!(concat!(env!("OUT_DIR"), "/cuda_steps.rs"));
}

/// Keeps one of two lists of items. A `cfg` in generated code would see the user's features, not this crate's.
#[cfg(feature = "cuda")]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_cuda {
    ({ $($with:tt)* } else $without:tt) => { $($with)* };
}

#[cfg(not(feature = "cuda"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_cuda {
    ($with:tt else { $($without:tt)* }) => { $($without)* };
}
