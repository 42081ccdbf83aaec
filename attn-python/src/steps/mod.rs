//! The steps around attention. Each takes the arguments of its schema in `_step_ops.py`, outputs included.

mod parts;
mod runner;

use std::any::Any;
use std::cell::RefCell;

use attnsmith::Device;
use attnsmith::steps::Steps;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use runner::Runner;

use crate::arguments::Arguments;
use crate::error::invalid;
use crate::plans::compile;
use crate::tensor::{Place, Tensor};
use crate::work::{Results, Work};

/// A step's name and its arguments, of which the first is a tensor.
pub struct StepCall<'py> {
    name: String,
    args: Bound<'py, PyTuple>,
    first: Tensor<'py>,
}

impl<'py> StepCall<'py> {
    /// `first` is the name of the first argument.
    pub fn new(name: String, first: &str, args: Bound<'py, PyTuple>) -> PyResult<Self> {
        Ok(Self { first: Tensor::read(first, args.get_item(0)?)?, name, args })
    }
}

impl<'py> Work<'py> for StepCall<'py> {
    fn tensor(&self) -> &Tensor<'py> {
        &self.first
    }

    unsafe fn run<D: Device>(&self, device: &D, _: usize) -> PyResult<Results<'py>> {
        let on = Runner { steps: loaded(self.args.py(), self.first.place, device)? };
        let args = &mut Arguments::new(&self.args);
        match self.name.as_str() {
            "rotate" => on.rotate(args),
            "append" => on.append(args),
            "restore" => on.restore(args),
            "locate" => on.locate(args),
            "page_table" => on.page_table(args),
            "merge" => on.merge(args),
            "select_keys" => on.select_keys(args),
            "compact" => on.compact(args),
            "project" => on.project(args),
            "project_append" => on.project_append(args),
            name => Err(invalid(format!("there is no step `{name}`"))),
        }?;
        Ok(Vec::new())
    }
}

/// The steps' kernels, which a thread loads once for each device.
fn loaded<D: Device>(py: Python<'_>, place: Place, device: &D) -> PyResult<Steps<D>> {
    thread_local! {
        static LOADED: RefCell<Vec<(Place, Box<dyn Any>)>> = RefCell::default();
    }
    let known = LOADED.with_borrow(|loaded| {
        let (_, steps) = loaded.iter().find(|(its_place, _)| *its_place == place)?;
        steps.downcast_ref::<Steps<D>>().map(|steps| steps.on(device))
    });
    known.map_or_else(
        || {
            let steps = compile(py, |kernels| kernels.steps(device), |_| "the steps' kernels")?;
            LOADED.with_borrow_mut(|loaded| loaded.push((place, Box::new(steps.clone()))));
            Ok(steps)
        },
        Ok,
    )
}
