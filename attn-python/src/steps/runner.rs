//! From each step's arguments to the library's struct.

use attnsmith::steps::{
    Append, Compact, Compression, Locate, Merge, PageTable, Partial, Project, ProjectAppend, Restore, Rotate,
    SelectKeys, Step, Steps,
};
use attnsmith::{DType, Device, Element, Layout, View, ViewMut};
use pyo3::prelude::*;

use super::parts::{Angles, Matrix, Slots};
use crate::arguments::Arguments;
use crate::error::{invalid, raise};
use crate::tensor::Tensor;

/// Runs steps on the device that holds their tensors, and on a GPU on torch's current stream.
pub struct Runner<D> {
    pub(super) steps: Steps<D>,
}

impl<D: Device> Runner<D> {
    pub fn read<'a>(&self, tensor: &'a Tensor<'_>) -> PyResult<View<'a, D>> {
        // SAFETY: `Arguments` keeps a call's tensors on one device, and `StepCall::run` makes the runner for that one.
        unsafe { tensor.view() }
    }

    pub fn write<'a>(&self, tensor: &'a Tensor<'_>) -> PyResult<ViewMut<'a, D>> {
        // SAFETY: as in `read`. If the caller's tensors overlap, only numbers are spoilt: a GPU checks each index that it
        // reads, and the CPU reads private copies of them.
        unsafe { tensor.view_mut() }
    }

    pub fn read_as<'a, T: Element>(&self, tensor: &'a Tensor<'_>) -> PyResult<View<'a, D, T>> {
        self.read(tensor)?.typed().map_err(raise)
    }

    pub fn write_as<'a, T: Element>(&self, tensor: &'a Tensor<'_>) -> PyResult<ViewMut<'a, D, T>> {
        self.write(tensor)?.typed().map_err(raise)
    }

    /// Reads the argument that ends every schema, and runs the step.
    pub fn finish<'a>(
        &self,
        args: &mut Arguments<'_>,
        status: &'a Option<Tensor<'_>>,
        step: impl Step<'a, D> + Send,
    ) -> PyResult<()> {
        let (word, steps) = (status.as_ref().map(|word| self.write_as(word)).transpose()?, &self.steps);
        let checked = args.value("check_indices")?;
        let run = || match (checked, word) {
            (true, _) => steps.run_checked(step),
            (false, Some(word)) => steps.run_reporting(step, word),
            (false, None) => steps.run(step),
        };
        args.py().detach(run).map_err(raise)
    }

    pub fn rotate(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (q, out, angles, status) = (args.rows("q")?, args.tensor("out")?, Angles::read(args)?, args.status()?);
        let rope = angles.as_ref().ok_or_else(|| invalid("`rope` has no tables"))?.view(self)?;
        self.finish(args, &status, Rotate::new(self.read(&q)?, self.write(&out)?, rope))
    }

    pub fn append(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (k, v) = (args.rows("k")?, args.rows("v")?);
        let (q, q_out) = (args.optional(|args| args.rows("q"))?, args.optional(|args| args.tensor("q_out"))?);
        let (slots, angles, status) = (Slots::read(args)?, Angles::read(args)?, args.status()?);
        let mut step = Append::new(self.read(&k)?, self.read(&v)?, slots.view(self, v.channels())?);
        if let Some(angles) = &angles {
            step = step.rope(angles.view(self)?);
        }
        if let (Some(q), Some(q_out)) = (&q, &q_out) {
            step = step.queries(self.read(q)?, self.write(q_out)?);
        }
        self.finish(args, &status, step)
    }

    pub fn restore(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (cache, out) = (args.tensor("cache")?, args.tensor("out")?);
        let (slots, scale) = (args.optional_integers("slots")?, args.optional_list("scale", DType::F32)?);
        let (status, mut step) = (args.status()?, Restore::new(self.read(&cache)?, self.write(&out)?));
        if let Some(slots) = &slots {
            step = step.slots(self.read(slots)?);
        }
        if let Some(scale) = &scale {
            step = step.scale(self.read_as(scale)?);
        }
        self.finish(args, &status, step)
    }

    pub fn locate(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (lens, cache) = (args.integers("kv_lens")?, [args.count("pages")?, args.count("page_size")?]);
        let (slots, positions) = (args.tensor("slots")?, args.tensor("positions")?);
        let (table, offsets) = (args.optional_integers("page_table")?, args.optional_integers("q_offsets")?);
        let status = args.status()?;
        let mut step =
            Locate::new(self.read(&lens)?, cache, self.write_as(&slots)?).positions(self.write_as(&positions)?);
        if let Some(table) = &table {
            step = step.page_table(self.read(table)?);
        }
        if let Some(offsets) = &offsets {
            step = step.q_offsets(self.read(offsets)?);
        }
        self.finish(args, &status, step)
    }

    pub fn page_table(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (slots, requests) = (args.integers("token_slots")?, args.integers("requests")?);
        let (lens, page_size) = (args.integers("kv_lens")?, args.count("page_size")?);
        let (out, status) = (args.tensor("out")?, args.status()?);
        let (slots, requests, lens) = (self.read(&slots)?, self.read(&requests)?, self.read(&lens)?);
        self.finish(args, &status, PageTable::new(slots, requests, lens, page_size, self.write_as(&out)?))
    }

    pub fn merge(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let part = (args.rows("part_out")?, args.typed("part_lse", DType::F32)?);
        let first_out = args.optional(|args| args.rows("first_out"))?;
        let first = first_out.zip(args.optional(|args| args.typed("first_lse", DType::F32))?);
        let (out, lse) = (args.tensor("out")?, args.typed("lse", DType::F32)?);
        let (layout, status) = (args.named::<Layout>("layout", "BNSD")?, args.status()?);
        let (part, out, lse) = (self.partial(&part)?, self.write(&out)?, self.write_as(&lse)?);
        let step = match &first {
            Some(first) => Merge::new(layout, [self.partial(first)?, part], out, lse),
            None => Merge::in_place(layout, part, out, lse),
        };
        self.finish(args, &status, step)
    }

    fn partial<'a>(&self, (out, lse): &'a (Tensor<'_>, Tensor<'_>)) -> PyResult<Partial<'a, D>> {
        Ok(Partial::new(self.read(out)?, self.read_as(lse)?))
    }

    pub fn select_keys(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (mass, lens) = (args.list("mass", DType::F32)?, args.optional_integers("kv_lens")?);
        let compression = Compression::new(args.count("keep")?, args.count("recent")?)
            .pool(args.count("pool")?)
            .average(args.value("average")?);
        let (kept, kept_lens, status) = (args.tensor("kept")?, args.tensor("kept_lens")?, args.status()?);
        let mut step = SelectKeys::new(compression, self.read_as(&mass)?, self.write_as(&kept)?)
            .kept_lens(self.write_as(&kept_lens)?);
        if let Some(lens) = &lens {
            step = step.kv_lens(self.read(lens)?);
        }
        self.finish(args, &status, step)
    }

    pub fn compact(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (k, v) = (args.tensor("k_cache")?, args.optional(|args| args.tensor("v_cache"))?);
        let (kept, table, status) =
            (args.list("kept", DType::I32)?, args.optional_integers("page_table")?, args.status()?);
        let mut step = match &v {
            Some(v) => Compact::new(self.write(&k)?, self.write(v)?, self.read_as(&kept)?),
            None => Compact::latent(self.write(&k)?, self.read_as(&kept)?),
        };
        if let Some(table) = &table {
            step = step.page_table(self.read(table)?);
        }
        self.finish(args, &status, step)
    }

    pub fn project(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (hidden, matrix, out) = (args.rows("hidden")?, Matrix::read(args)?, args.tensor("out")?);
        let status = args.status()?;
        self.finish(args, &status, Project::new(self.read(&hidden)?, matrix.view(self)?, self.write(&out)?))
    }

    pub fn project_append(&self, args: &mut Arguments<'_>) -> PyResult<()> {
        let (hidden, matrix, q) = (args.rows("hidden")?, Matrix::read(args)?, args.tensor("q_out")?);
        let (slots, angles, status) = (Slots::read(args)?, Angles::read(args)?, args.status()?);
        let mut step =
            ProjectAppend::new(self.read(&hidden)?, matrix.view(self)?, self.write(&q)?, slots.view(self, 0)?);
        if let Some(angles) = &angles {
            step = step.rope(angles.view(self)?);
        }
        self.finish(args, &status, step)
    }
}
