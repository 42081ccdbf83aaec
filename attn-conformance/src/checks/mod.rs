//! The checks, by name.

mod backward;
mod bad;
#[cfg(feature = "cuda")]
mod cuda;
mod decode;
mod dims;
mod dropout;
mod fp8;
mod int8;
mod invariant;
mod latent;
mod mass;
#[cfg(feature = "npu")]
pub mod npu;
mod packing;
mod paged;
mod pitfalls;
#[cfg(feature = "cuda")]
mod ptx;
mod rows;
mod shapes;
mod sparse;
mod steps;
#[cfg(feature = "cuda")]
mod tuning;
mod variants;

use anyhow::Result;
use attnsmith::{DType, Device};

use crate::Rig;
use crate::case::Case;
use crate::features::Latent;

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

    /// As `cases`, for those that `cases` derives from one.
    fn of(name: impl Into<String>, base: Case, cases: fn(&Case) -> Vec<Case>) -> Self {
        Self::new(name, move |rig| rig.verify(cases(&base)))
    }

    /// One small case, for a first look at a kernel, and for tools that run it slowly.
    fn tiny(area: &str, name: &str, case: Case) -> Self {
        Self::of(format!("{area}::tiny_{name}"), case, |case| vec![case.clone()])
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
    let areas = [
        shapes::checks(),
        packing::checks(),
        pitfalls::checks(),
        variants::checks(),
        dims::checks(),
        paged::checks(),
        decode::checks(),
        fp8::checks(),
        latent::checks(),
        sparse::checks(),
        mass::checks(),
        invariant::checks(),
        bad::checks(),
        steps::checks(),
        backward::checks(),
        dropout::checks(),
        int8::checks(),
        rows::checks(),
    ];
    areas.into_iter().flatten().collect()
}

/// The whole suite, and the checks of what only a CPU serves.
pub fn cpu_checks() -> Vec<Check<attnsmith::Cpu>> {
    checks().into_iter().chain(int8::cpu_checks()).collect()
}

/// The whole suite, and the checks that only a GPU can run.
#[cfg(feature = "cuda")]
pub fn cuda_checks() -> Vec<Check<attnsmith::Cuda>> {
    cuda::checks().into_iter().chain(ptx::checks()).chain(tuning::checks()).chain(checks()).collect()
}

/// The two keys that most checks start from. They differ in type and in tile.
fn bf16_128() -> Case {
    Case::new(DType::Bf16, 128)
}

fn f16_64() -> Case {
    Case::new(DType::F16, 64)
}

/// DeepSeek's absorbed attention.
fn mla() -> Case {
    Case {
        scale: Some(192f32.powf(-0.5) / 2.0),
        ..Case::new(DType::Bf16, 576).latent(512, Latent::Joined).causal().heads(16, 1)
    }
}
