//! The host's time to enqueue one decode-sized call from Rust. `host_time.py` has the same call from Python.

use std::time::{Duration, Instant};

use attnsmith::{Cuda, Device, Inputs, Kernels, Options, Outputs, Result, Tensor, Workspace, bf16};

/// Few enough calls a round that the GPU's queue never fills, which would make the host wait for it.
const CALLS: u32 = 100;
const ROUNDS: usize = 31;

fn main() -> Result<()> {
    let (cuda, kernels, options) = (Cuda::new(0)?, Kernels::builtin(), Options::new().causal(true));
    let (q, kv) = (Tensor::<_, bf16>::zeros(&cuda, &[1, 32, 1, 128])?, Tensor::zeros(&cuda, &[1, 8, 1024, 128])?);
    let inputs = || Inputs::new(q.view(), kv.view(), kv.view());
    let plan = kernels.plan(&cuda, &options, &inputs())?;
    let mut out = Tensor::<_, bf16>::zeros(&cuda, plan.out_shape())?;
    let mut workspace = Workspace::new(&cuda, plan.workspace_bytes())?;
    let run = time(&cuda, || plan.run(&cuda, &inputs(), Outputs::new(out.view_mut()), &mut workspace))?;
    let plan_and_run = time(&cuda, || {
        kernels.plan(&cuda, &options, &inputs())?.run(&cuda, &inputs(), Outputs::new(out.view_mut()), &mut workspace)
    })?;
    println!("{}: run {run:.1?}, plan and run {plan_and_run:.1?}", cuda.name());
    Ok(())
}

/// The median of the rounds' means.
fn time(cuda: &Cuda, mut call: impl FnMut() -> Result<()>) -> Result<Duration> {
    let round = |_| {
        cuda.synchronize()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call()).map(|()| start.elapsed() / CALLS)
    };
    let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    rounds.sort_unstable();
    Ok(rounds[ROUNDS / 2])
}
