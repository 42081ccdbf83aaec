//! Each thread's recent plans. The layers of a model repeat a few shapes, so most calls find theirs here.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use attnsmith::{BackwardPlan, DType, Device, Inputs, Kernels, Options, Plan};
use pyo3::prelude::*;

use crate::error::raise;
use crate::request::{Request, TENSORS};
use crate::tensor::{Dims, Place};

const KEPT: usize = 16;
const SLOW: Duration = Duration::from_secs(1);

/// All that a plan depends on. A run checks the rest, such as the shapes of parameters.
#[derive(PartialEq)]
struct Signature {
    /// The type of the plan.
    pass: TypeId,
    place: Place,
    threads: usize,
    /// For each tensor that is given: which it is, its type, its shape and whether its rows are aligned.
    tensors: ArrayVec<(usize, DType, Dims, bool), TENSORS>,
    v_dim: Option<usize>,
    options: Options,
}

/// The plan of either pass, on any device.
pub trait AnyPlan: Any + Send {
    fn kernel_name(&self) -> &str;
    fn explain(&self) -> String;
}

/// The plan of either pass.
pub trait Pass<D>: AnyPlan + Sized {
    fn plan(kernels: &Kernels, device: &D, options: &Options, inputs: &Inputs<'_, D>) -> attnsmith::Result<Self>;
}

macro_rules! passes {
    ($($plan:ident by $method:ident),+) => {$(
        impl<D: Device> AnyPlan for $plan<D> {
            fn kernel_name(&self) -> &str {
                $plan::kernel_name(self)
            }

            fn explain(&self) -> String {
                $plan::explain(self)
            }
        }

        impl<D: Device> Pass<D> for $plan<D> {
            fn plan(kernels: &Kernels, on: &D, options: &Options, inputs: &Inputs<'_, D>) -> attnsmith::Result<Self> {
                kernels.$method(on, options, inputs)
            }
        }
    )+};
}

passes!(Plan by plan, BackwardPlan by plan_backward);

struct Entry {
    signature: Signature,
    plan: Box<dyn AnyPlan>,
}

thread_local! {
    /// The latest is first.
    static RECENT: RefCell<VecDeque<Rc<Entry>>> = RefCell::default();
}

/// Calls `with` on the plan for a request. `threads` is the CPU's count, on which a workspace's size depends.
pub fn with_plan<D: Device, P: Pass<D>, R>(
    request: &Request<'_>,
    device: &D,
    threads: usize,
    inputs: &Inputs<'_, D>,
    with: impl FnOnce(&P) -> PyResult<R>,
) -> PyResult<R> {
    let given = request.tensors().into_iter().enumerate().filter_map(|(which, tensor)| Some((which, tensor?)));
    let signature = Signature {
        pass: TypeId::of::<P>(),
        place: request.q.place,
        threads,
        tensors: given.map(|(which, t)| (which, t.dtype, t.shape.clone(), t.has_aligned_rows())).collect(),
        v_dim: request.choices.v_dim,
        options: request.choices.options.clone(),
    };
    let known =
        RECENT.with_borrow_mut(|recent| recent.remove(recent.iter().position(|entry| entry.signature == signature)?));
    let entry = match known {
        Some(entry) => entry,
        None => {
            let make = |kernels: &Kernels| P::plan(kernels, device, &signature.options, inputs);
            let plan = compile(request.q.object.py(), make, P::kernel_name)?;
            Rc::new(Entry { signature, plan: Box::new(plan) })
        }
    };
    RECENT.with_borrow_mut(|recent| {
        recent.truncate(KEPT - 1);
        recent.push_front(entry.clone());
    });
    let plan: &dyn Any = &*entry.plan;
    with(plan.downcast_ref().expect("a signature holds the type of its plan"))
}

/// Does what may compile, without holding the interpreter. `name` says what has been compiled.
pub fn compile<T: Send>(
    py: Python<'_>,
    make: impl FnOnce(&Kernels) -> attnsmith::Result<T> + Send,
    name: impl FnOnce(&T) -> &str,
) -> PyResult<T> {
    static KERNELS: LazyLock<Kernels> = LazyLock::new(Kernels::builtin);
    // Built while the interpreter is held, so that no fork sees it half done.
    let kernels = &*KERNELS;
    let (made, took) = py.detach(|| {
        let start = Instant::now();
        (make(kernels), start.elapsed())
    });
    let made = made.map_err(raise)?;
    if took > SLOW {
        crate::host(py, "note_slow_compile", (name(&made), took.as_secs_f64()))?;
    }
    Ok(made)
}

/// The key and the kernel of this thread's latest call.
pub fn explain_latest() -> Option<String> {
    RECENT.with_borrow(|recent| recent.front().map(|entry| entry.plan.explain()))
}
