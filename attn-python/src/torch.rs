//! The `torch` module, and the route that a call takes through it.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

use crate::dlpack::Exchange;

/// The objects of the `torch` module that every call needs.
pub struct Torch {
    pub tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    pub exchange: Exchange,
    pub float32: Py<PyAny>,
    pub uint8: Py<PyAny>,
    pub contiguous_format: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    get_num_threads: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let get = |name: &str| torch.getattr(name).map(Bound::unbind);
            Ok(Self {
                tensor: get("Tensor")?,
                parameter: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
                exchange: Exchange::of(&torch.getattr("Tensor")?)?,
                float32: get("float32")?,
                uint8: get("uint8")?,
                contiguous_format: get("contiguous_format")?,
                is_grad_enabled: get("is_grad_enabled")?,
                get_num_threads: get("get_num_threads")?,
            })
        })
    }

    /// The threads that torch uses for one op.
    pub fn threads(&self, py: Python<'_>) -> PyResult<usize> {
        self.get_num_threads.bind(py).call0()?.extract()
    }

    /// The longest route that a tensor among `values`, or in a list among them, needs.
    pub fn route<'py>(&self, values: impl Iterator<Item = Bound<'py, PyAny>>) -> PyResult<Route> {
        let mut route = Route::Direct;
        for value in values.filter(|value| !value.is_none()) {
            let (py, kind) = (value.py(), value.get_type());
            route = route.max(if kind.is(&self.tensor) || kind.is(&self.parameter) {
                let is_recorded = value.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                    && self.is_grad_enabled.bind(py).call0()?.is_truthy()?;
                match (value.getattr(intern!(py, "is_meta"))?.is_truthy()?, is_recorded) {
                    (true, _) => Route::Dispatcher,
                    (false, true) => Route::Autograd,
                    (false, false) => Route::Direct,
                }
            } else if let Ok(list) = value.cast_exact::<PyList>() {
                // An `autograd.Function` doesn't look into lists.
                if self.route(list.iter())? == Route::Direct { Route::Direct } else { Route::Dispatcher }
            } else if kind.is_subclass(self.tensor.bind(py))? {
                Route::Dispatcher
            } else {
                Route::Direct
            });
        }
        Ok(route)
    }
}

/// What a call has to go through. `_route.py` has the same numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Direct,
    Autograd,
    Dispatcher,
}
