//! What tuning tables change about a plan. A table may name any kernel, so they need the generator.

#[cfg(feature = "jit")]
mod follow;
#[cfg(feature = "jit")]
mod tables;

use std::sync::Arc;

#[cfg(feature = "jit")]
pub use self::tables::Tables;
use super::module::Module;

/// Names the user's table, or is `off`.
const VARIABLE: &str = "ATTN_TUNING";

/// How a packed kernel's keys are dealt out, where that isn't left to the planner.
#[derive(Clone, Copy, Default)]
pub struct Split {
    /// The most on a multiprocessor.
    pub workers: Option<u32>,
    /// The fewest that are worth a worker.
    pub least_blocks: Option<u32>,
}

/// A main kernel of the forward pass.
#[derive(Clone)]
pub struct Tuned {
    pub module: Arc<Module>,
    pub split: Split,
    /// Which table chose it and what that says, if one did.
    pub note: Option<Arc<str>>,
}

impl From<Arc<Module>> for Tuned {
    fn from(module: Arc<Module>) -> Self {
        Self { module, split: Split::default(), note: None }
    }
}

#[cfg(not(feature = "jit"))]
impl super::origin::Origin<'_> {
    pub fn tuned(
        &self,
        cuda: &super::Cuda,
        family: attn_spec::cuda::Family,
        _: &crate::plan::Problem,
    ) -> crate::Result<Tuned> {
        static CHECKED: std::sync::Once = std::sync::Once::new();
        CHECKED.call_once(|| {
            if std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty() && value != "off") {
                warn(&format!("{VARIABLE} is ignored: tuning tables need attnsmith's feature `jit`"));
            }
        });
        self.load(cuda, family).map(Tuned::from)
    }
}

/// Python, and many a Rust program, has no subscriber, and would never hear of it.
fn warn(message: &str) {
    use std::io::Write;
    if tracing::dispatcher::get_default(|dispatcher| dispatcher.is::<tracing::subscriber::NoSubscriber>()) {
        _ = writeln!(std::io::stderr(), "attnsmith: warning: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
