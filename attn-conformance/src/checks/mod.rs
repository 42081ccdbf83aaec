//! The checks, by name.

#[cfg(feature = "cuda")]
mod cuda;
mod dims;
mod packing;
mod pitfalls;
#[cfg(feature = "cuda")]
mod ptx;
mod rows;
mod shapes;
mod variants;

use anyhow::Result;
use attnsmith::{DType, Device};

use crate::Rig;
use crate::case::Case;

type Body<D> = Box<dyn Fn(&Rig<D>) -> Result<()> + Send + Sync>;

/// One test. It needs only a few kernels, since on a GPU each takes a second or two to compile.
pub struct Check<D> {
    /// As `group::name`.
    pub name: String,
    /// Whether it is in the short list, which touches every feature once.
    pub quick: bool,
    body: Body<D>,
}

impl<D: Device> Check<D> {
    fn new(name: impl Into<String>, body: impl Fn(&Rig<D>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), quick: false, body: Box::new(body) }
    }

    /// Compares each case with the reference.
    fn cases(name: impl Into<String>, cases: impl Fn() -> Vec<Case> + Send + Sync + 'static) -> Self {
        Self::new(name, move |rig| rig.verify(cases()))
    }

    fn quick_if(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    fn quick(self) -> Self {
        self.quick_if(true)
    }

    /// Runs it on each of the rig's targets.
    pub fn run(&self, rig: &Rig<D>) -> Result<()> {
        (self.body)(rig)
    }
}

/// The whole suite.
pub fn checks<D: Device>() -> Vec<Check<D>> {
    [shapes::checks(), packing::checks(), pitfalls::checks(), variants::checks(), dims::checks(), rows::checks()]
        .into_iter()
        .flatten()
        .collect()
}

/// The whole suite, and the checks that only a GPU can run.
#[cfg(feature = "cuda")]
pub fn cuda_checks() -> Vec<Check<attnsmith::Cuda>> {
    cuda::checks().into_iter().chain(ptx::checks()).chain(checks()).collect()
}

/// The two keys that most checks start from. They differ in type and in tile.
fn bf16_128() -> Case {
    Case::new(DType::Bf16, 128)
}

fn f16_64() -> Case {
    Case::new(DType::F16, 64)
}
