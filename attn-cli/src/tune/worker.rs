//! The process that runs kernels. It compiles none, and finds them in the cache that its parent fills.

use std::collections::HashMap;

use anyhow::{Error, Result};
use attn_codegen::cuda::schedule::{Settings, Space};
use attn_spec::Key;
use attn_spec::cuda::Family;
use attnsmith::cudarc::driver::CudaSlice;
use attnsmith::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use attnsmith::{Cuda, Device, Implementation, Inputs, Kernels, Layout, Outputs, Plan, Tensor, Workspace};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::job::{Gpu, Job};
use super::link;
use super::pool::{Masks, Pool};
use super::verdict::{Timings, median};
use crate::mock::{Mock, Sizes};
use crate::workload::precision;

/// Written before each timed run, to empty L2.
const FLUSH_BYTES: usize = 256 << 20;

/// A schedule's [`Settings`].
pub type Numbers = Vec<(String, u32)>;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Its reply is a [`Gpu`].
    Describe,
    /// Compares a schedule's result with the reference kernel's, and then runs it once on each of the `larger` calls.
    Check { job: Job, schedule: Numbers, sizes: Sizes, larger: Vec<Sizes> },
    /// Its reply is [`Timings`]. The rounds are even in number.
    Time { job: Job, schedules: Vec<Numbers>, sizes: Sizes, rounds: usize, turn_seconds: f64 },
}

/// `params` are the custom scalars, and `shrink` divides the amount that is written to empty L2.
pub fn serve(cuda: Result<Cuda>, keys: &[Key], params: &[(String, f64)], shrink: usize) -> Result<()> {
    let start = |cuda: Cuda| {
        let flush = cuda.stream().alloc_zeros(FLUSH_BYTES.div_ceil(shrink * shrink))?;
        let (kernels, pool, references) = (Kernels::builtin(), Pool::default(), HashMap::new());
        Ok(Worker { cuda, kernels, keys, params, pool, flush, references })
    };
    let mut worker = cuda.and_then(start);
    link::serve(|request| worker.as_mut().map_err(|error| Error::msg(format!("{error:#}")))?.answer(request))
}

struct Worker<'a> {
    cuda: Cuda,
    kernels: Kernels,
    keys: &'a [Key],
    params: &'a [(String, f64)],
    pool: Pool,
    flush: CudaSlice<u8>,
    /// The reference kernel's output for the call that a job is checked on.
    references: HashMap<Job, Vec<u8>>,
}

/// A call, with plans for it and room for what they write.
struct Runner<'a> {
    cuda: &'a Cuda,
    inputs: Inputs<'a, Cuda>,
    plans: Vec<Plan<Cuda>>,
    out: Tensor<Cuda>,
    workspace: Workspace<Cuda>,
    flush: &'a mut CudaSlice<u8>,
}

impl Worker<'_> {
    fn answer(&mut self, request: Request) -> Result<Value> {
        let gpu = Gpu::of(&self.cuda);
        let space = |job: Job| job.space(self.keys, &gpu).map_err(Error::msg);
        match request {
            Request::Describe => Ok(to_value(gpu)?),
            Request::Check { job, schedule, sizes, larger } => {
                let (space, schedule) = (space(job)?, [Some(schedule)]);
                if !self.references.contains_key(&job) {
                    let reference = self.runner(&space, sizes, Masks::Random, &[None])?.output()?;
                    self.references.insert(job, reference);
                }
                let (key, output) = (&space.key, self.runner(&space, sizes, Masks::Random, &schedule)?.output()?);
                attn_reference::check_agreement(precision(key.dtype), key.v_dim, &output, &self.references[&job])
                    .map_err(|fault| Error::msg(format!("it is wrong: {fault}")))?;
                for sizes in larger {
                    self.runner(&space, sizes, Masks::Open, &schedule)?.run(0)?;
                }
                self.cuda.synchronize()?;
                Ok(Value::Null)
            }
            Request::Time { job, schedules, sizes, rounds, turn_seconds } => {
                let (space, schedules) = (space(job)?, schedules.into_iter().map(Some).collect::<Vec<_>>());
                Ok(to_value(self.runner(&space, sizes, Masks::Open, &schedules)?.time(rounds, turn_seconds)?)?)
            }
        }
    }

    /// `None` among the schedules stands for the reference kernel.
    fn runner<'a>(
        &'a mut self,
        space: &'a Space,
        sizes: Sizes,
        masks: Masks,
        schedules: &[Option<Numbers>],
    ) -> Result<Runner<'a>> {
        let (cuda, mock) = (&self.cuda, Mock { key: &space.key, sizes, layout: Layout::Bsnd });
        let scalar = |param: &attn_spec::Param| self.params.iter().rfind(|it| it.0 == param.name).map(|it| it.1);
        let inputs = mock.inputs(&self.pool.views(cuda, &mock, masks)?, scalar)?;
        let plan = |schedule: &Option<Numbers>| {
            let (cuda, implementation) = match schedule {
                None => (cuda.clone(), Implementation::Reference),
                Some(numbers) => {
                    let schedule = space.resolve(&Settings(numbers.clone())).map_err(Error::msg)?;
                    let is_portable = space.family == Family::Ampere;
                    // SAFETY: the schedule is legal for the space's key, and only a call with that key is planned.
                    let cuda = unsafe { cuda.with_schedule(schedule) };
                    (cuda, if is_portable { Implementation::Portable } else { Implementation::Tuned })
                }
            };
            Ok(self.kernels.plan(&cuda, &mock.options().implementation(implementation), &inputs)?)
        };
        let plans = schedules.iter().map(plan).collect::<Result<Vec<_>>>()?;
        let out = Tensor::zeros_of(cuda, space.key.dtype, plans[0].out_shape())?;
        let workspace = Workspace::new(cuda, plans.iter().map(Plan::workspace_bytes).max().unwrap_or(0))?;
        Ok(Runner { cuda, inputs, plans, out, workspace, flush: &mut self.flush })
    }
}

impl Runner<'_> {
    fn run(&mut self, plan: usize) -> Result<()> {
        Ok(self.plans[plan].run(self.cuda, &self.inputs, Outputs::new(self.out.view_mut()), &mut self.workspace)?)
    }

    fn output(mut self) -> Result<Vec<u8>> {
        self.run(0)?;
        Ok(self.out.to_bytes()?)
    }

    /// The clock follows the power drawn, so the plans take turns. Every other round is the one before in reverse,
    /// which cancels a steady drift, and each such pair starts with another plan.
    ///
    /// Everything is enqueued before anything is read, so that the GPU never waits for the host.
    fn time(mut self, rounds: usize, turn_seconds: f64) -> Result<Timings> {
        let (stream, plans) = (self.cuda.stream(), self.plans.len());
        let mark = || stream.record_event(Some(CU_EVENT_DEFAULT));
        let mut enqueue = |plan| {
            stream.memset_zeros(self.flush)?;
            let start = mark()?;
            self.run(plan)?;
            anyhow::Ok((start, mark()?))
        };
        let (first, second) = (enqueue(0)?.1, enqueue(0)?.1);
        let runs = (turn_seconds * 1e3 / f64::from(first.elapsed_ms(&second)?)).round().clamp(1.0, 30.0) as usize;
        let mut marks: Vec<Vec<Vec<_>>> = (0..plans).map(|_| Vec::new()).collect();
        let pair = |first: usize| (first..first + plans).chain((first..first + plans).rev());
        for plan in (0..rounds / 2).flat_map(pair).map(|turn| turn % plans) {
            marks[plan].push((0..runs).map(|_| enqueue(plan)).collect::<Result<_>>()?);
        }
        let of_turn = |turn: &Vec<_>| {
            let times =
                turn.iter().map(|(start, end): &(attnsmith::cudarc::driver::CudaEvent, _)| start.elapsed_ms(end));
            Ok(median(times.map(|time| time.map(f64::from)).collect::<Result<_, _>>()?))
        };
        marks.iter().map(|turns| turns.iter().map(of_turn).collect()).collect()
    }
}
