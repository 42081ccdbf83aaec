//! What a typed wrapper does at run time: it holds a call to the parts of its spec that types can't express.

use std::fmt::Debug;
use std::sync::Arc;

use attn_spec::{Custom, DType, Layout, MaskMode, Quant, Setting};

use crate::error::{ensure, fail};
use crate::plan::Problem;
use crate::table::Table;
use crate::{BackwardPlan, Device, Element, Inputs, Options, Outputs, Plan, Result, Tensor, View, Workspace};

/// The calls that a spec allows.
#[derive(Debug)]
#[allow(missing_docs, reason = "each is the spec's field of the same name")]
pub struct Signature {
    pub name: &'static str,
    pub layout: Layout,
    /// Each pair of `qk_dim` and `v_dim`.
    pub dims: &'static [(usize, usize)],
    /// Query heads to a key head, if the spec fixes that.
    pub group_size: Option<usize>,
    pub causal: Setting,
    pub window_left: Setting<usize>,
    pub window_right: Setting<usize>,
    pub softcap: Setting<f32>,
    pub mask_modes: &'static [MaskMode],
    pub true_hides: bool,
    pub custom: Option<fn() -> Arc<Custom>>,
    pub dropout: Setting,
    /// `None` is the queries' type.
    pub kv_dtypes: &'static [Option<DType>],
    /// `None` is exact. The first is the default.
    pub quants: &'static [Option<Quant>],
}

impl Signature {
    /// The defaults, with everything that the spec fixes.
    pub fn options(&self) -> Options {
        let with = |quant: Quant| Options::new().qk_quant(quant.qk).pv_dtype(quant.pv_dtype).pv_accum(quant.pv_accum);
        self.quants[0]
            .map_or_else(Options::new, with)
            .layout(self.layout)
            .causal(self.causal == Setting::On)
            .window_left(fixed(self.window_left))
            .window_right(fixed(self.window_right))
            .softcap(fixed(self.softcap))
            .true_hides(self.true_hides)
            .with_custom(self.custom.map(|custom| custom()))
    }

    /// Plans a call, if the spec allows it.
    pub fn plan<D: Device>(&self, table: &Table, on: &D, options: &Options, inputs: &Inputs<'_, D>) -> Result<Plan<D>> {
        table.plan(on, &self.admit(options, inputs)?, inputs)
    }

    /// As `plan`, for the gradients.
    pub fn plan_backward<D: Device>(
        &self,
        table: &Table,
        on: &D,
        options: &Options,
        inputs: &Inputs<'_, D>,
    ) -> Result<BackwardPlan<D>> {
        table.plan_backward(on, &self.admit(options, inputs)?, inputs)
    }

    /// The options to plan with.
    fn admit<D: Device>(&self, options: &Options, inputs: &Inputs<'_, D>) -> Result<Options> {
        self.check_options(options)?;
        // Where the masks are optional, `true_hides` is for the calls that have one.
        let has_booleans = inputs.key_padding.is_some() || inputs.mask.as_ref().map(View::dtype) == Some(DType::Bool);
        let options = options.clone().true_hides(self.true_hides && has_booleans);
        self.check_tensors(&Problem::new(&options, inputs, false)?)?;
        Ok(options)
    }

    fn check_options(&self, options: &Options) -> Result<()> {
        let (name, own) = (self.name, self.options());
        ensure!(
            (options.layout, options.true_hides, &options.custom) == (own.layout, own.true_hides, &own.custom),
            "the spec `{name}` fixes the layout ({}), `true_hides`, the score and the mask, and these options change \
             one; start from `{name}::options()`",
            self.layout
        );
        ensure!(
            self.causal.states().contains(&options.causal),
            "`causal` is {}, which the spec `{name}` doesn't allow; give the spec `causal = [false, true]`",
            options.causal
        );
        ensure!(
            self.dropout.states().contains(&(options.dropout > 0.0)),
            "`dropout` is {}, which the spec `{name}` doesn't allow; give the spec `dropout = [false, true]`",
            options.dropout
        );
        ensure!(
            self.quants.contains(&options.quant()),
            "the spec `{name}` doesn't list this `qk_quant`, `pv_dtype` and `pv_accum` ({}); add them to it",
            options.quant().map_or_else(|| "none".to_owned(), |quant| quant.words().collect::<Vec<_>>().join(" "))
        );
        self.check_setting("window_left", self.window_left, options.window_left)?;
        self.check_setting("window_right", self.window_right, options.window_right)?;
        self.check_setting("softcap", self.softcap, options.softcap)
    }

    fn check_setting<T: Debug + PartialEq>(&self, field: &str, setting: Setting<T>, given: Option<T>) -> Result<()> {
        let name = self.name;
        match (setting, given) {
            (Setting::Off, Some(given)) => {
                fail!(Invalid, "`{field}` is {given:?}, but the spec `{name}` has none; give the spec `{field} = true`")
            }
            (Setting::On, None) => {
                fail!(Invalid, "the spec `{name}` needs a `{field}`; pass `{name}::options().{field}(..)`")
            }
            (Setting::Fixed(value), given) if given.as_ref() != Some(&value) => {
                fail!(Invalid, "the spec `{name}` fixes `{field}` at {value:?}; to vary it, write `{field} = true`")
            }
            _ => Ok(()),
        }
    }

    fn check_tensors(&self, problem: &Problem) -> Result<()> {
        let (name, shape, features) = (self.name, &problem.shape, problem.key.variant.features);
        let dims = (shape.qk_dim, shape.v_dim);
        ensure!(
            self.dims.contains(&dims),
            "`q` and `v` have head dims {dims:?}, but the spec `{name}` has only {:?}; change its `head_dim`",
            self.dims
        );
        ensure!(
            self.kv_dtypes.contains(&problem.key.storage.fp8),
            "`k` is {}, which the spec `{name}` doesn't list; add that to its `kv_dtype`",
            shape.kv_dtype
        );
        let group_size = shape.group();
        if let Some(own) = self.group_size.filter(|&own| own != group_size) {
            fail!(
                Invalid,
                "`q` has {group_size} heads to a key head, but the spec `{name}` has {own}; change its `gqa`"
            );
        }
        let mut allowed = self.mask_modes.iter().map(|mode| mode.features(shape.dtype, self.true_hides));
        ensure!(
            allowed.any(|own| (own.key_padding, own.mask) == (features.key_padding, features.mask)),
            "the call's masks are `{}`, which the spec `{name}` doesn't list; add that to its `mask_mode`",
            MaskMode::of(features)
        );
        Ok(())
    }
}

fn fixed<T>(setting: Setting<T>) -> Option<T> {
    if let Setting::Fixed(value) = setting { Some(value) } else { None }
}

/// Runs a plan into a new tensor, with a workspace of its own.
pub fn forward<D: Device, T: Element>(plan: &Plan<D>, device: &D, inputs: &Inputs<'_, D>) -> Result<Tensor<D, T>> {
    ensure!(plan.probs_shape().is_none(), "`forward` gives only the output; for `return_probs`, make a `Plan`");
    let mut out = Tensor::zeros(device, plan.out_shape())?;
    plan.run(device, inputs, Outputs::new(out.view_mut()), &mut Workspace::new(device, plan.workspace_bytes())?)?;
    Ok(out)
}
