//! The op's arguments, in the order of the schema in `_op.py`.

use std::str::FromStr;

use attnsmith::{Align, DType, Device, Implementation, Inputs, Layout, Options, UnknownName, View};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::iter::BoundTupleIterator;
use pyo3::types::{PyString, PyTuple};

use crate::error::{invalid, raise};
use crate::expressions::{self, Param, Value};
use crate::torch::{Place, Tensor};

/// One call. All its tensors are on `q`'s device, and have the types and strides that the library takes.
pub struct Request<'py> {
    pub q: Tensor<'py>,
    k: Tensor<'py>,
    v: Tensor<'py>,
    mask: Option<Tensor<'py>>,
    key_padding: Option<Tensor<'py>>,
    q_offsets: Option<Tensor<'py>>,
    kv_offsets: Option<Tensor<'py>>,
    kv_lens: Option<Tensor<'py>>,
    sinks: Option<Tensor<'py>>,
    alibi_slopes: Option<Tensor<'py>>,
    params: Vec<Param<'py>>,
    pub options: Options,
    pub return_lse: bool,
    /// The channels of the output to keep, if `v` has been padded.
    pub unpadded_v_dim: Option<usize>,
}

impl<'py> Request<'py> {
    pub fn read(args: &Bound<'py, PyTuple>) -> PyResult<Self> {
        let mut args = Arguments(args.iter());
        let q = Tensor::read("q", args.next()?)?;
        let place = q.place;
        let (k, v) = (tensor_on(place, "k", args.next()?)?, tensor_on(place, "v", args.next()?)?);
        let mut request = Self {
            q,
            k,
            v,
            mask: args.optional(|mask| tensor_on(place, "mask", mask))?,
            key_padding: args.typed(place, "key_padding", DType::Bool)?,
            q_offsets: args.list(place, "q_offsets", DType::I32)?,
            kv_offsets: args.list(place, "kv_offsets", DType::I32)?,
            kv_lens: args.list(place, "kv_lens", DType::I32)?,
            sinks: args.list(place, "sinks", DType::F32)?,
            alibi_slopes: args.list(place, "alibi_slopes", DType::F32)?,
            params: expressions::read_params(place, &args.next()?, &args.next()?, &args.next()?)?,
            options: Options::new()
                .layout(args.named::<Layout>("layout", "BNSD")?)
                .causal(args.value("causal")?)
                .align(args.align()?)
                .softcap(args.value::<Option<f32>>("softcap")?)
                .window_left(args.window("window_left")?)
                .window_right(args.window("window_right")?)
                .true_hides(args.value("true_hides")?)
                .return_probs(args.value("return_probs")?),
            return_lse: args.value("return_lse")?,
            unpadded_v_dim: None,
        };
        let implementation = args.named::<Implementation>("implementation", "auto")?;
        let scale: Option<f32> = args.value("scale")?;
        let custom = expressions::parse(args.value("score")?, args.value("mask")?, &request.params)?;
        request.options = request.options.implementation(implementation).scale(scale).with_custom(custom);
        if request.q_offsets.is_some() != request.kv_offsets.is_some() {
            return Err(invalid("`q_offsets` and `kv_offsets` go together; pass both or neither"));
        }
        // A copy costs far less than going without a GPU's tiled kernels.
        let is_tiled =
            place != Place::Cpu && request.q.dtype.size() == 2 && implementation != Implementation::Reference;
        if is_tiled {
            request.pad_channels(scale)?;
        }
        for tensor in [&mut request.q, &mut request.k, &mut request.v] {
            if !tensor.has_dense_rows() || (is_tiled && !tensor.has_aligned_rows()) {
                tensor.copy()?;
            }
        }
        Ok(request)
    }

    /// Adds channels of zeros, which change no score, until the rows are whole pieces of 16 bytes.
    fn pad_channels(&mut self, scale: Option<f32>) -> PyResult<()> {
        let dims = [&self.q, &self.k, &self.v].map(|tensor| tensor.shape.last().copied().unwrap_or(0));
        let [qk_dim, k_dim, v_dim] = dims;
        // A faulty call is to be refused as it was made.
        if (qk_dim | v_dim).is_multiple_of(8) || qk_dim != k_dim || dims.contains(&0) {
            return Ok(());
        }
        for ((name, tensor), dim) in [("q", &mut self.q), ("k", &mut self.k), ("v", &mut self.v)].into_iter().zip(dims)
        {
            if !dim.is_multiple_of(8) {
                let padded =
                    crate::host(tensor.object.py(), "pad_channels", (&tensor.object, dim.next_multiple_of(8)))?;
                *tensor = Tensor::read(name, padded)?;
            }
        }
        let unpadded = (qk_dim as f64).sqrt().recip() as f32;
        self.options = std::mem::take(&mut self.options).scale(scale.unwrap_or(unpadded));
        self.unpadded_v_dim = Some(v_dim).filter(|dim| !dim.is_multiple_of(8));
        Ok(())
    }

    /// The tensors whose shapes and types a plan depends on, each in its fixed place.
    pub fn tensors(&self) -> impl Iterator<Item = Option<&Tensor<'py>>> {
        let optional = [&self.mask, &self.key_padding, &self.q_offsets, &self.kv_lens, &self.sinks, &self.alibi_slopes];
        [&self.q, &self.k, &self.v].map(Some).into_iter().chain(optional.map(Option::as_ref))
    }

    /// The call's inputs.
    ///
    /// # Safety
    /// They must be used only on `q`'s device, and on a GPU only on torch's current stream.
    pub unsafe fn inputs<'a, D: Device>(&'a self) -> PyResult<Inputs<'a, D>> {
        // SAFETY: every tensor is on `q`'s device, and the rest is this function's own condition.
        let view = |tensor: &'a Tensor<'py>| -> PyResult<View<'a, D>> { unsafe { tensor.view() } };
        let mut inputs = Inputs::new(view(&self.q)?, view(&self.k)?, view(&self.v)?);
        if let Some(mask) = &self.mask {
            inputs = inputs.mask(view(mask)?);
        }
        if let Some(padding) = &self.key_padding {
            inputs = inputs.key_padding(view(padding)?.typed().map_err(raise)?);
        }
        if let (Some(q), Some(kv)) = (&self.q_offsets, &self.kv_offsets) {
            inputs = inputs.offsets(view(q)?.typed().map_err(raise)?, view(kv)?.typed().map_err(raise)?);
        }
        if let Some(lens) = &self.kv_lens {
            inputs = inputs.kv_lens(view(lens)?.typed().map_err(raise)?);
        }
        if let Some(sinks) = &self.sinks {
            inputs = inputs.sinks(view(sinks)?.typed().map_err(raise)?);
        }
        if let Some(slopes) = &self.alibi_slopes {
            inputs = inputs.alibi_slopes(view(slopes)?.typed().map_err(raise)?);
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

/// Reads a tensor that must be where `q` is.
pub fn tensor_on<'py>(place: Place, name: &str, object: Bound<'py, PyAny>) -> PyResult<Tensor<'py>> {
    let tensor = Tensor::read(name, object)?;
    if tensor.place != place {
        return Err(invalid(format!("`{name}` is on {} and `q` is on {place}; move them to one device", tensor.place)));
    }
    Ok(tensor)
}

/// The arguments that have not been read yet.
struct Arguments<'py>(BoundTupleIterator<'py>);

impl<'py> Arguments<'py> {
    fn next(&mut self) -> PyResult<Bound<'py, PyAny>> {
        self.0.next().ok_or_else(|| PyTypeError::new_err("too few arguments for attnsmith::attention"))
    }

    fn optional<T>(&mut self, read: impl FnOnce(Bound<'py, PyAny>) -> PyResult<T>) -> PyResult<Option<T>> {
        Some(self.next()?).filter(|value| !value.is_none()).map(read).transpose()
    }

    fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
        let value = self.next()?;
        value.extract::<T>().map_err(|error| {
            let cause: PyErr = error.into();
            PyTypeError::new_err(format!("`{name}` can't be {value:?}: {}", cause.value(value.py())))
        })
    }

    /// `usual` spells the default, which is then not parsed.
    fn named<T: FromStr<Err = UnknownName> + Default>(&mut self, name: &str, usual: &str) -> PyResult<T> {
        match self.value::<Bound<'py, PyString>>(name)?.to_str()? {
            text if text == usual => Ok(T::default()),
            text => text.parse().map_err(invalid),
        }
    }

    /// A name, and then an offset that takes its place if there is one.
    fn align(&mut self) -> PyResult<Align> {
        let (named, offset) = (self.named("align", "bottom_right")?, self.value::<Option<i32>>("align")?);
        Ok(offset.map_or(named, Align::Offset))
    }

    fn window(&mut self, name: &str) -> PyResult<Option<usize>> {
        let negative = |keys| invalid(format!("`{name}` is {keys}, but it can't be negative; use None for no limit"));
        self.value::<Option<i64>>(name)?.map(|keys| usize::try_from(keys).map_err(|_| negative(keys))).transpose()
    }

    fn typed(&mut self, place: Place, name: &str, dtype: DType) -> PyResult<Option<Tensor<'py>>> {
        self.optional(|object| match tensor_on(place, name, object)? {
            tensor if tensor.dtype == dtype => Ok(tensor),
            tensor => Err(PyTypeError::new_err(format!("`{name}` is {}, but it must be {dtype}", tensor.dtype))),
        })
    }

    fn list(&mut self, place: Place, name: &str, dtype: DType) -> PyResult<Option<Tensor<'py>>> {
        let mut list = self.typed(place, name, dtype)?;
        // The CPU checks indices and then trusts them, while other Python threads run and could change the caller's.
        let must_be_private = place == Place::Cpu && dtype == DType::I32;
        list.iter_mut().filter(|list| must_be_private || !list.has_dense_rows()).try_for_each(Tensor::copy)?;
        Ok(list)
    }
}
