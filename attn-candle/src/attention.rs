//! The call, and the copies and conversions that candle's tensors may need first.

use attnsmith::Options;
use candle_core::{DType, Result, Tensor, bail};

use crate::autograd;
use crate::call::{Call, Role};

/// Attention's options, with the tensors other than Q, K and V. A clone shares the tensors.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    options: Options,
    tensors: Vec<(Role, Tensor)>,
}

impl Attention {
    /// Attention with these options and no further tensors.
    pub fn new(options: Options) -> Self {
        Self { options, tensors: Vec::new() }
    }

    /// A mask that broadcasts to `[batch, q_heads, q_len, kv_len]`: u8 (nonzero attends), or a float to be added.
    pub fn mask(self, mask: &Tensor) -> Self {
        self.with(Role::Mask, mask)
    }

    /// `[batch, kv_len]` u8: nonzero for the keys to attend to.
    pub fn key_padding(self, padding: &Tensor) -> Self {
        self.with(Role::KeyPadding, padding)
    }

    /// For TND: where each sequence's queries and keys start, and where the last ends. `[batch + 1]` u32 or i32.
    pub fn offsets(self, q: &Tensor, kv: &Tensor) -> Self {
        self.with(Role::QOffsets, q).with(Role::KvOffsets, kv)
    }

    /// `[batch]` u32 or i32: the keys in use in each sequence.
    pub fn kv_lens(self, lens: &Tensor) -> Self {
        self.with(Role::KvLens, lens)
    }

    /// `[q_heads]`: a logit for each head that joins the softmax and has no value.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        self.with(Role::Sinks, sinks)
    }

    /// `[q_heads]`: each score loses its head's slope times the distance.
    pub fn alibi_slopes(self, slopes: &Tensor) -> Self {
        self.with(Role::AlibiSlopes, slopes)
    }

    /// `[2]` i64: the seed and the offset of [dropout](Options::dropout). Give each layer and each step its own.
    pub fn rng(self, state: &Tensor) -> Self {
        self.with(Role::Rng, state)
    }

    /// The output, in the type and layout of `q`. Gradients go to Q, K, V, the sinks and an additive mask.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        Ok(autograd::apply(self.call([q, k, v])?, false)?.0)
    }

    /// The output and the log of each softmax denominator: f32 `[batch, q_heads, q_len]`, or `[q_heads, tokens]`.
    pub fn forward_with_lse(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let (out, lse) = autograd::apply(self.call([q, k, v])?, true)?;
        Ok((out, lse.expect("it was asked for")))
    }

    fn with(mut self, role: Role, tensor: &Tensor) -> Self {
        self.tensors.retain(|(earlier, _)| *earlier != role);
        self.tensors.push((role, tensor.clone()));
        self
    }

    fn call(&self, qkv: [&Tensor; 3]) -> Result<Call> {
        let others = self.tensors.iter().map(|(role, tensor)| (role.name(), tensor));
        for (name, tensor) in ["q", "k", "v"].into_iter().zip(qkv).chain(others) {
            let (theirs, ours) = (tensor.device(), qkv[0].device());
            if !theirs.same_device(ours) {
                bail!("`{name}` is on {theirs:?} and `q` is on {ours:?}; move them to one device");
            }
        }
        let prepare = |(role, tensor): &(Role, Tensor)| {
            let tensor = match role {
                Role::Mask | Role::KeyPadding => tensor.clone(),
                Role::Sinks | Role::AlibiSlopes if tensor.dtype().is_float() => {
                    tensor.to_dtype(DType::F32)?.contiguous()?
                }
                _ => tensor.contiguous()?,
            };
            Ok((*role, tensor))
        };
        let tensors = self.tensors.iter().map(prepare).collect::<Result<_>>()?;
        let [q, k, v] = qkv.map(with_usable_rows);
        Ok(Call { options: self.options.clone(), qkv: [q?, k?, v?], tensors })
    }
}

/// The tensor, or a copy if its rows have gaps or, on a GPU, could have the alignment of the tiled kernels and don't.
pub(crate) fn with_usable_rows(tensor: &Tensor) -> Result<Tensor> {
    let layout = tensor.layout();
    let mut axes = layout.dims().iter().zip(layout.stride()).rev();
    let Some((&dim, &step)) = axes.next() else {
        return Ok(tensor.clone());
    };
    let is_whole = |elements: usize| (elements * tensor.dtype().size_in_bytes()).is_multiple_of(16);
    let is_aligned = is_whole(layout.start_offset()) && axes.all(|(&len, &stride)| len <= 1 || is_whole(stride));
    if (dim > 1 && step != 1) || (tensor.device().is_cuda() && is_whole(dim) && !is_aligned) {
        tensor.force_contiguous()
    } else {
        Ok(tensor.clone())
    }
}
