//! The rules of a spec's fields.

use attn_spec::limits::{MAX_HEAD_DIM, MAX_LEN};
use attn_spec::{DType, Key, Layout, MaskMode, Setting, parse_name};

use super::Spec;
use super::value::{Data, Field, Value};
use crate::diagnostic::{Fault, Place};
use crate::expr::check_identifier;
use crate::rust::input_names;

/// The format that this release reads.
const VERSION: i64 = 1;

/// The most keys that one spec asks for.
const MAX_KERNELS: usize = 64;

pub const FIELDS: [&str; 29] = [
    "version",
    "name",
    "dtype",
    "head_dim",
    "v_dim",
    "layout",
    "gqa",
    "causal",
    "window_left",
    "window_right",
    "softcap",
    "alibi",
    "sinks",
    "kv_lens",
    "mask_mode",
    "true_hides",
    "tree_mask",
    "paged",
    "sparse",
    "latent",
    "kv_dtype",
    "qk_quant",
    "pv_dtype",
    "pv_accum",
    "dropout",
    "backward",
    "params",
    "score",
    "mask",
];

/// The spec, or everything that is wrong with it. A missing field is reported at `start`.
pub fn check(fields: &[Field], start: Place) -> Result<Spec, Vec<Fault>> {
    let mut checker = Checker { fields: Vec::new(), faults: Vec::new(), start };
    fields.iter().for_each(|field| checker.add(field));
    // Another version's fields would only give misleading errors.
    if let Some(version) = checker.get("version").filter(|value| !matches!(value.data, Data::Int(VERSION))) {
        return Err(vec![version.expected(&format!("`version = {VERSION}`, the format that this attnsmith reads"))]);
    }
    let spec = checker.spec();
    if checker.faults.is_empty() {
        checker.check_together(&spec);
    }
    if checker.faults.is_empty() { Ok(spec) } else { Err(checker.faults) }
}

/// Reads on after a fault, with a default in place of the faulty value, so that one run finds them all.
pub struct Checker<'a> {
    fields: Vec<(&'static str, &'a Value)>,
    pub faults: Vec<Fault>,
    start: Place,
}

impl<'a> Checker<'a> {
    fn add(&mut self, field: &'a Field) {
        match parse_name("field", &field.name, &FIELDS.map(|name| (name, name))) {
            Ok(name) if self.get(name).is_none() => self.fields.push((name, &field.value)),
            Ok(name) => self.faults.push(field.place.fault(format!("`{name}` is given twice; keep one"))),
            Err(unknown) => self.faults.push(field.place.fault(unknown)),
        }
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.fields.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
    }

    pub fn optional<T>(&mut self, name: &str, read: impl FnOnce(&'a Value) -> Result<T, Fault>) -> Option<T> {
        let named = |fault: Fault| fault.place.fault(format!("in `{name}`: {}", fault.message));
        read(self.get(name)?).map_err(|fault| self.faults.push(named(fault))).ok()
    }

    fn required<T: Default>(&mut self, name: &str, example: &str, read: impl Fn(&Value) -> Result<T, Fault>) -> T {
        if self.get(name).is_none() {
            let line = match self.start {
                Place::Byte(_) => format!("{name} = {example}"),
                Place::Token(_) => format!("{name}: {}", example.trim_matches('"')),
            };
            self.faults.push(self.start.fault(format!("`{name}` is missing; add a line such as `{line}`")));
        }
        self.optional(name, read).unwrap_or_default()
    }

    fn spec(&mut self) -> Spec {
        let dim = |value: &Value| value.integer(1..=MAX_HEAD_DIM);
        let window = |value: &Value| value.setting(|keys| keys.integer(0..=MAX_LEN));
        // A macro's input is source code, which the crate's own version governs.
        if let Place::Byte(_) = self.start {
            self.required("version", &VERSION.to_string(), |_| Ok(()));
        }
        Spec {
            name: self.required("name", "\"my_attention\"", name),
            dtypes: self.required("dtype", "\"bf16\"", |value| value.choices(element_type)),
            head_dims: self.required("head_dim", "128", |value| value.choices(dim)),
            v_dim: self.optional("v_dim", dim),
            layout: self.optional("layout", Value::named::<Layout>).unwrap_or_default(),
            group_size: self.optional("gqa", group_size).flatten(),
            causal: self.optional("causal", Value::switch).unwrap_or(Setting::Off),
            window_left: self.optional("window_left", window).unwrap_or(Setting::Off),
            window_right: self.optional("window_right", window).unwrap_or(Setting::Off),
            softcap: self.optional("softcap", |value| value.setting(Value::positive)).unwrap_or(Setting::Off),
            alibi: self.optional("alibi", Value::switch).unwrap_or(Setting::Off),
            sinks: self.optional("sinks", Value::switch).unwrap_or(Setting::Off),
            kv_lens: self.optional("kv_lens", Value::switch).unwrap_or(Setting::Off),
            mask_modes: (self.optional("mask_mode", |value| value.choices(Value::named)))
                .unwrap_or_else(|| vec![MaskMode::default()]),
            true_hides: self.optional("true_hides", Value::flag).unwrap_or(false),
            custom: self.custom(),
            tree_mask: self.optional("tree_mask", Value::switch).unwrap_or(Setting::Off),
            dropout: self.optional("dropout", Value::switch).unwrap_or(Setting::Off),
            paged: self.optional("paged", Value::switch).unwrap_or(Setting::Off),
            sparse: self.optional("sparse", Value::switch).unwrap_or(Setting::Off),
            latent: self.optional("latent", Value::flag).unwrap_or(false),
            kv_dtypes: self.kv_dtypes(),
            quants: self.quants(),
            backward: self.optional("backward", Value::flag).unwrap_or(false),
        }
    }

    /// The rules between fields.
    fn check_together(&mut self, spec: &Spec) {
        if spec.true_hides && !spec.mask_modes.iter().any(|mode| mode.has_booleans()) {
            self.refuse("true_hides", "`true_hides` needs a `mask_mode` with `key_padding` or `boolean`");
        }
        if spec.causal == Setting::On && spec.window_right != Setting::Off {
            self.refuse("window_right", "`window_right` does nothing, as `causal` hides every later key; remove one");
        }
        if spec.latent && spec.dims().any(|(qk_dim, v_dim)| v_dim > qk_dim) {
            self.refuse(
                "v_dim",
                "with `latent` the values are channels of the keys, so `v_dim` can't exceed `head_dim`",
            );
        }
        let params = spec.custom.iter().flat_map(|custom| &custom.params);
        for name in params.map(|param| &param.name).filter(|name| input_names(spec).contains(name)) {
            self.refuse(
                "params",
                &format!("parameter `{name}` has the name of one of this spec's inputs; choose another"),
            );
        }
        let keys = spec.keys();
        if let Some([one, other]) = keys.iter().find_map(Key::conflict) {
            self.refuse(
                one,
                &format!("there is no kernel with both `{one}` and `{other}`; give each a spec of its own"),
            );
        }
        let kernels = keys.len();
        if kernels > MAX_KERNELS {
            let count = format!("the lists multiply to {kernels} kernels, but the limit for a spec is {MAX_KERNELS}");
            self.refuse("name", &format!("{count}; shorten them, or split the spec"));
        }
    }

    pub fn refuse(&mut self, name: &str, message: &str) {
        self.faults.push(self.get(name).map_or(self.start, |value| value.place).fault(message));
    }
}

fn name(value: &Value) -> Result<String, Fault> {
    let name = value.text()?;
    check_identifier(name).map(|()| name.to_owned()).map_err(|message| value.place.fault(message))
}

fn element_type(value: &Value) -> Result<DType, Fault> {
    Some(value.named::<DType>()?).filter(|dtype| dtype.is_float()).ok_or_else(|| value.expected("f32, f16 or bf16"))
}

fn group_size(value: &Value) -> Result<Option<usize>, Fault> {
    match value.data {
        Data::Bool(any) => Ok((!any).then_some(1)),
        Data::Int(_) => value.integer(1..=MAX_LEN).map(Some),
        _ => Err(value.expected("`true`, `false`, or the number of query heads to a key head")),
    }
}
