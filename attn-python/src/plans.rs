//! Each thread's recent plans. The layers of a model repeat a few shapes, so most calls find theirs here.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use attnsmith::{DType, Device, Inputs, Kernels, Options, Plan};
use pyo3::prelude::*;

use crate::error::raise;
use crate::request::Request;
use crate::torch::{Dims, Place};

const KEPT: usize = 16;
const SLOW: Duration = Duration::from_secs(1);

/// All that a plan depends on. A run checks the rest, such as the shapes of parameters.
#[derive(PartialEq)]
struct Signature {
    place: Place,
    threads: usize,
    /// Type, shape and whether the rows are aligned.
    tensors: ArrayVec<Option<(DType, Dims, bool)>, 9>,
    options: Options,
}

trait AnyPlan: Any {
    fn explain(&self) -> String;
}

impl<D: Device> AnyPlan for Plan<D> {
    fn explain(&self) -> String {
        Plan::explain(self)
    }
}

struct Entry {
    signature: Signature,
    plan: Box<dyn AnyPlan>,
}

thread_local! {
    /// The latest is first.
    static RECENT: RefCell<VecDeque<Rc<Entry>>> = RefCell::default();
}

/// Calls `with` on the plan for a request. `threads` is the CPU's count, on which a workspace's size depends.
pub fn with_plan<D: Device, R>(
    request: &Request<'_>,
    device: &D,
    threads: usize,
    inputs: &Inputs<'_, D>,
    with: impl FnOnce(&Plan<D>) -> PyResult<R>,
) -> PyResult<R> {
    let tensors = request.tensors().map(|tensor| tensor.map(|t| (t.dtype, t.shape.clone(), t.has_aligned_rows())));
    let signature =
        Signature { place: request.q.place, threads, options: request.options.clone(), tensors: tensors.collect() };
    let known =
        RECENT.with_borrow_mut(|recent| recent.remove(recent.iter().position(|entry| entry.signature == signature)?));
    let entry = match known {
        Some(entry) => entry,
        None => {
            let plan: Box<dyn AnyPlan> = Box::new(plan(request.q.object.py(), device, &request.options, inputs)?);
            Rc::new(Entry { signature, plan })
        }
    };
    RECENT.with_borrow_mut(|recent| {
        recent.truncate(KEPT - 1);
        recent.push_front(entry.clone());
    });
    let plan: &dyn Any = &*entry.plan;
    with(plan.downcast_ref().expect("a signature's place fixes the kind of its plan"))
}

/// Plans without holding the interpreter, since that may compile.
fn plan<D: Device>(py: Python<'_>, device: &D, options: &Options, inputs: &Inputs<'_, D>) -> PyResult<Plan<D>> {
    static KERNELS: LazyLock<Kernels> = LazyLock::new(Kernels::builtin);
    // Built while the interpreter is held, so that no fork sees it half done.
    let kernels = &*KERNELS;
    let (plan, took) = py.detach(|| {
        let start = Instant::now();
        (kernels.plan(device, options, inputs), start.elapsed())
    });
    let plan = plan.map_err(raise)?;
    if took > SLOW {
        crate::host(py, "note_slow_compile", (plan.kernel_name(), took.as_secs_f64()))?;
    }
    Ok(plan)
}

/// The key and the kernel of this thread's latest call.
pub fn explain_latest() -> Option<String> {
    RECENT.with_borrow(|recent| recent.front().map(|entry| entry.plan.explain()))
}
