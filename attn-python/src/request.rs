//! The arguments of attention, in the order of the schema in `_schema.py`.

use attnsmith::{DType, Device, Implementation, Inputs, View};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arguments::Arguments;
use crate::error::invalid;
use crate::expressions::{self, Param, Value};
use crate::options::Choices;
use crate::tensor::{Place, Tensor};

/// The most tensors that a plan depends on.
pub const TENSORS: usize = 17;

/// One call. All its tensors are on `q`'s device, and have the types and strides that the library takes.
pub struct Request<'py> {
    pub q: Tensor<'py>,
    pub k: Tensor<'py>,
    /// A latent call has none.
    pub v: Option<Tensor<'py>>,
    pub mask: Option<Tensor<'py>>,
    pub sinks: Option<Tensor<'py>>,
    k_rotary: Option<Tensor<'py>>,
    key_padding: Option<Tensor<'py>>,
    tree_mask: Option<Tensor<'py>>,
    q_offsets: Option<Tensor<'py>>,
    kv_offsets: Option<Tensor<'py>>,
    kv_lens: Option<Tensor<'py>>,
    page_table: Option<Tensor<'py>>,
    indices: Option<Tensor<'py>>,
    alibi_slopes: Option<Tensor<'py>>,
    k_scale: Option<Tensor<'py>>,
    v_scale: Option<Tensor<'py>>,
    rng: Option<Tensor<'py>>,
    pub status: Option<Tensor<'py>>,
    params: Vec<Param<'py>>,
    pub choices: Choices,
    /// The caller's `qk_dim` and `v_dim`, if channels have been added.
    pub unpadded: Option<[usize; 2]>,
}

impl<'py> Request<'py> {
    pub fn read(args: &mut Arguments<'py>) -> PyResult<Self> {
        let params;
        let mut request = Self {
            q: args.tensor("q")?,
            k: args.tensor("k")?,
            v: args.optional(|args| args.tensor("v"))?,
            mask: args.optional(|args| args.tensor("mask"))?,
            sinks: args.optional_list("sinks", DType::F32)?,
            k_rotary: args.optional(|args| args.tensor("k_rotary"))?,
            key_padding: args.optional(|args| args.typed("key_padding", DType::Bool))?,
            tree_mask: args.optional(|args| args.typed("tree_mask", DType::Bool))?,
            q_offsets: args.optional_list("q_offsets", DType::I32)?,
            kv_offsets: args.optional_list("kv_offsets", DType::I32)?,
            kv_lens: args.optional_list("kv_lens", DType::I32)?,
            page_table: args.optional_list("page_table", DType::I32)?,
            indices: args.optional_list("indices", DType::I32)?,
            alibi_slopes: args.optional_list("alibi_slopes", DType::F32)?,
            k_scale: args.optional_list("k_scale", DType::F32)?,
            v_scale: args.optional_list("v_scale", DType::F32)?,
            rng: args.optional_list("rng", DType::I64)?,
            status: args.status()?,
            choices: {
                params = expressions::read_params(args)?;
                Choices::read(args, &params)?
            },
            params,
            unpadded: None,
        };
        request.check_together()?;
        request.arrange()?;
        Ok(request)
    }

    /// The rules that the library's types make it impossible to break.
    fn check_together(&self) -> PyResult<()> {
        if self.q_offsets.is_some() != self.kv_offsets.is_some() && self.page_table.is_none() {
            return Err(invalid("`q_offsets` and `kv_offsets` go together; pass both or neither"));
        }
        if self.kv_offsets.is_some() && self.page_table.is_some() {
            return Err(invalid("a `page_table` takes the place of `kv_offsets`; leave those out"));
        }
        if self.k_scale.is_some() != self.v_scale.is_some() {
            return Err(invalid("`k_scale` and `v_scale` go together; pass both or neither"));
        }
        match [self.v.is_some(), self.choices.v_dim.is_some(), self.k_rotary.is_some()].map(u8::from).iter().sum() {
            1u8 => Ok(()),
            0 => Err(PyTypeError::new_err(
                "`v` must be a torch.Tensor, unless `v_dim` or `k_rotary` makes `k` a latent cache",
            )),
            _ => Err(invalid("each of `v`, `v_dim` and `k_rotary` says where the values are; pass only one")),
        }
    }

    /// Whether CUDA's tiled kernels would serve the call, given aligned rows.
    fn is_tiled(&self) -> bool {
        matches!(self.q.place, Place::Cuda(_))
            && self.q.dtype.size() == 2
            && self.choices.implementation != Implementation::Reference
    }

    /// A copy costs far less than going without a GPU's tiled kernels, unless the call reads only a part of a cache.
    fn arrange(&mut self) -> PyResult<()> {
        let is_tiled = self.is_tiled();
        let may_copy_keys = is_tiled && self.page_table.is_none() && self.indices.is_none();
        if may_copy_keys && self.k.dtype == self.q.dtype {
            self.pad_channels()?;
        }
        self.q.arrange(is_tiled)?;
        let mut keys = [Some(&mut self.k), self.v.as_mut(), self.k_rotary.as_mut()].into_iter().flatten();
        keys.try_for_each(|tensor| tensor.arrange(may_copy_keys))
    }

    /// Adds channels of zeros, which change no score, until the rows are whole pieces of 16 bytes.
    fn pad_channels(&mut self) -> PyResult<()> {
        let Some(v) = &mut self.v else { return Ok(()) };
        let dims = [&self.q, &self.k, &*v].map(Tensor::channels);
        let [qk_dim, k_dim, v_dim] = dims;
        // A faulty call is to be refused as it was made.
        if (qk_dim | v_dim).is_multiple_of(8) || qk_dim != k_dim || dims.contains(&0) {
            return Ok(());
        }
        [&mut self.q, &mut self.k, v].into_iter().try_for_each(Tensor::pad_channels)?;
        let scale = self.choices.scale.unwrap_or((qk_dim as f64).sqrt().recip() as f32);
        self.choices.options = std::mem::take(&mut self.choices.options).scale(scale);
        self.unpadded = Some([qk_dim, v_dim]);
        Ok(())
    }

    /// Does to the output or its gradient what has been done to `v`.
    pub fn arrange_like_v(&self, tensor: &mut Tensor<'py>) -> PyResult<()> {
        if self.unpadded.is_some() {
            tensor.pad_channels()?;
        }
        tensor.arrange(self.is_tiled())
    }

    /// The tensors whose shapes and types a plan depends on, each in its fixed place.
    pub fn tensors(&self) -> [Option<&Tensor<'py>>; TENSORS] {
        [
            Some(&self.q),
            Some(&self.k),
            self.v.as_ref(),
            self.mask.as_ref(),
            self.sinks.as_ref(),
            self.k_rotary.as_ref(),
            self.key_padding.as_ref(),
            self.tree_mask.as_ref(),
            self.q_offsets.as_ref(),
            self.kv_offsets.as_ref(),
            self.kv_lens.as_ref(),
            self.page_table.as_ref(),
            self.indices.as_ref(),
            self.alibi_slopes.as_ref(),
            self.k_scale.as_ref(),
            self.v_scale.as_ref(),
            self.rng.as_ref(),
        ]
    }

    /// The call's inputs.
    ///
    /// # Safety
    /// They must be used only on `q`'s device, and on a GPU only on torch's current stream.
    pub unsafe fn inputs<'a, D: Device>(&'a self) -> PyResult<Inputs<'a, D>> {
        // SAFETY: every tensor is on `q`'s device, and the rest is this function's own condition.
        let view = |tensor: &'a Tensor<'py>| -> PyResult<View<'a, D>> { unsafe { tensor.view() } };
        let (q, k) = (view(&self.q)?, view(&self.k)?);
        let mut inputs = match (&self.v, &self.k_rotary) {
            (Some(v), _) => Inputs::new(q, k, view(v)?),
            (None, Some(rotary)) => Inputs::latent_parts(q, k, view(rotary)?),
            (None, None) => Inputs::latent(q, k, self.choices.v_dim.unwrap_or(0)),
        };
        macro_rules! add {
            ($($method:ident($($field:ident),+)),+) => {$(
                if let ($(Some($field),)+) = ($(&self.$field,)+) {
                    inputs = inputs.$method($(view($field)?.typed().map_err(crate::error::raise)?),+);
                }
            )+};
        }
        add!(sinks(sinks), key_padding(key_padding), tree_mask(tree_mask), alibi_slopes(alibi_slopes), rng(rng));
        add!(q_offsets(q_offsets), offsets(q_offsets, kv_offsets), kv_lens(kv_lens), page_table(page_table));
        add!(indices(indices), kv_scales(k_scale, v_scale));
        if let Some(mask) = &self.mask {
            inputs = inputs.mask(view(mask)?);
        }
        for Param { name, value } in &self.params {
            inputs = match value {
                Value::Float(value) => inputs.param(name, *value),
                Value::Int(value) => inputs.param(name, *value),
                Value::Bool(value) => inputs.param(name, *value),
                Value::Tensor(tensor) => inputs.param(name, view(tensor)?),
            };
        }
        Ok(inputs)
    }
}
