//! The steps around attention and the ready-made caches, against plain models of them on the host.

mod append;
mod attend;
mod caches;
mod compress;
mod merge;
mod project;
mod refusals;
mod replay;
mod runner;
mod sink;
mod tables;

use anyhow::{Context, Result};
use attnsmith::Device;

use self::runner::Runner;
use super::Check;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let areas = [
        append::checks(),
        project::checks(),
        tables::checks(),
        merge::checks(),
        compress::checks(),
        refusals::checks(),
        caches::checks(),
        replay::checks(),
    ];
    areas.into_iter().flatten().collect()
}

fn check<D: Device>(name: &'static str, body: fn(&Runner<D>) -> Result<()>) -> Check<D> {
    Check::new(name, move |rig| {
        rig.targets
            .iter()
            .try_for_each(|target| body(&Runner::new(target, name, rig.observer)?).context(target.name.clone()))
    })
}
