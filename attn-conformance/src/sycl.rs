//! The suite on a SYCL device.

use anyhow::Result;
use attnsmith::Implementation::{Auto, Portable};
use attnsmith::Sycl;

use crate::{Case, Check, Rig, Target};

/// The first device, with XMX where it has that, and without.
pub fn sycl_targets() -> Result<Vec<Target<Sycl>>> {
    let serves = |case: &Case| {
        let Case { latent, sparse, int8, dropout, backward, .. } = case;
        latent.is_none() && sparse.is_none() && int8.is_none() && dropout.is_none() && backward.is_none()
    };
    Ok(Target::each(&Sycl::new(0)?, &[Auto, Portable]).into_iter().map(|target| target.serving(serves)).collect())
}

/// Compiles the checks' kernels many to a file, which is several times faster than one at a time.
pub fn sycl_precompile(targets: &[&Target<Sycl>], checks: &[&Check<Sycl>]) -> Result<()> {
    let Some(first) = targets.first() else { return Ok(()) };
    Ok(first.device.precompile_for(|dry| {
        for &target in targets {
            let rig = Rig::new(vec![Target { device: dry.clone(), ..target.clone() }]);
            // They fail, since this device only notes what they plan.
            checks.iter().for_each(|check| drop(check.run(&rig)));
        }
    })?)
}
