//! The key table: what was generated, and how a call finds it.

use attn_spec::cuda::Embedded;
use attn_spec::{Key, MaskMode, Quant};

use crate::{Error, ErrorKind, cpu};

/// The kernels generated for one key.
#[derive(Debug)]
pub struct Row {
    /// The specs that ask for it.
    pub specs: &'static [&'static str],
    /// Builds the key.
    pub key: fn() -> Key,
    /// The variant's score and mask, compiled for each instruction set.
    pub cpu: &'static cpu::ScoreStage,
    /// Empty without the `cuda` feature.
    pub cuda: &'static [Embedded],
    /// Those that a build script compiled.
    pub sycl: &'static [attn_spec::sycl::Embedded],
    /// The key's own module and then that of the steps. Empty without the `npu` feature, or if an NPU can't serve the key.
    pub npu: &'static [&'static attn_spec::npu::Embedded],
}

/// A key that a spec asks for and that a Cargo feature leaves out.
#[derive(Debug)]
pub struct Absent {
    /// The specs that ask for it.
    pub specs: &'static [&'static str],
    /// Builds the key.
    pub key: fn() -> Key,
    /// The feature that would generate it.
    pub feature: &'static str,
}

/// The kernels generated from one or more specs.
#[derive(Clone, Copy, Debug)]
pub struct KernelSet {
    #[doc(hidden)]
    pub rows: &'static [Row],
    #[doc(hidden)]
    pub absent: &'static [Absent],
}

/// Rows by key.
#[derive(Clone, Debug)]
pub struct Table {
    /// The CPU's matrix loops, which every variant shares.
    pub cpu_loops: &'static cpu::Loops,
    /// The one module of the steps around attention. Empty without the `cuda` feature.
    pub cuda_steps: &'static [Embedded],
    rows: Vec<(Key, &'static Row)>,
    absent: Vec<&'static Absent>,
}

impl Table {
    /// A table without rows.
    pub fn new(cpu_loops: &'static cpu::Loops) -> Self {
        Self { cpu_loops, cuda_steps: &[], rows: Vec::new(), absent: Vec::new() }
    }

    /// Adds rows. Kernels follow from their key alone, so a key that is already there is not a conflict.
    pub fn with(mut self, set: KernelSet) -> Self {
        for row in set.rows {
            let key = (row.key)();
            if self.rows.iter().all(|(known, _)| *known != key) {
                self.rows.push((key, row));
            }
        }
        self.absent.extend(set.absent);
        self
    }

    /// Every row, in the order in which it was added.
    pub fn rows(&self) -> impl Iterator<Item = (&Key, &'static Row)> {
        self.rows.iter().map(|(key, row)| (key, *row))
    }

    /// The row that serves `call` with the fewest spare channels.
    pub fn find(&self, call: &Key) -> Option<(&Key, &'static Row)> {
        self.rows().filter(|(key, _)| key.covers(call)).min_by_key(|(key, _)| key.qk_dim + key.v_dim)
    }

    /// The keys that Cargo features leave out.
    pub fn absent(&self) -> impl Iterator<Item = (Key, &'static Absent)> {
        self.absent.iter().map(|&absent| ((absent.key)(), absent))
    }

    /// The error for a key that [`find`](Self::find) doesn't find.
    pub fn miss(&self, call: &Key) -> Error {
        let nearest = match self.rows().min_by_key(|(key, _)| distance(key, call)) {
            Some((key, row)) => format!("the nearest is `{key}`, from the spec {}", row.specs.join(", ")),
            None => "the table is empty".to_owned(),
        };
        let left_out = self.absent().filter(|(key, _)| key.covers(call)).min_by_key(|(key, _)| key.qk_dim + key.v_dim);
        let fix = match left_out {
            Some((_, absent)) => format!("Enable attnsmith's feature `{}`", absent.feature),
            None => {
                let lines: Vec<String> = spec_lines(call).iter().map(|line| format!("`{line}`")).collect();
                let custom = if call.variant.custom.is_some() { " and this call's score and mask" } else { "" };
                format!("Pass `Kernels::with` the `KERNELS` of a spec that has {}{custom}", lines.join(", "))
            }
        };
        let message = format!("no kernel for `{call}`; {nearest}. {fix}, or let the feature `jit` generate it");
        Error::new(ErrorKind::NoKernel, message)
    }
}

/// How many things a spec for `key` would have to change to serve `call`, and then how far apart the dims are.
fn distance(key: &Key, call: &Key) -> (usize, usize) {
    let (has, needs) = (key.choices(), call.choices());
    let shared = has.iter().filter(|word| needs.contains(word)).count();
    let too_narrow = key.qk_dim < call.qk_dim || key.v_dim < call.v_dim;
    let changes = has.len() + needs.len() - 2 * shared + usize::from(key.dtype != call.dtype) + usize::from(too_narrow);
    (changes, key.qk_dim.abs_diff(call.qk_dim) + key.v_dim.abs_diff(call.v_dim))
}

/// The lines of a spec file that ask for `key`, but for its custom part.
fn spec_lines(key: &Key) -> Vec<String> {
    let mut lines = vec![format!("dtype = \"{}\"", key.dtype), format!("head_dim = {}", key.qk_dim)];
    lines.extend((key.v_dim != key.qk_dim).then(|| format!("v_dim = {}", key.v_dim)));
    let switches = key.variant.features.switches().into_iter().chain(key.storage.switches());
    let switches = switches.chain([("backward", key.backward)]);
    lines.extend(switches.filter(|(_, on)| *on).map(|(name, _)| format!("{name} = true")));
    lines.extend(key.storage.fp8.map(|dtype| format!("kv_dtype = \"{dtype}\"")));
    if let Some(Quant { qk, pv_dtype, pv_accum }) = key.quant {
        let fields = [("qk_quant", qk.name()), ("pv_dtype", pv_dtype.name()), ("pv_accum", pv_accum.name())];
        lines.extend(fields.map(|(field, value)| format!("{field} = \"{value}\"")));
    }
    let mode = MaskMode::of(key.variant.features);
    lines.extend((mode != MaskMode::default()).then(|| format!("mask_mode = \"{mode}\"")));
    lines
}
