//! Streams, graphs and contexts.

mod hopper;

use anyhow::{Context, Result, ensure};
use attnsmith::cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUgraphNodeType, CUstreamCaptureMode};
use attnsmith::cudarc::driver::{CudaContext, CudaGraph};
use attnsmith::{Cuda, DType, Device, ErrorKind, Implementation, Layout, QkQuant};

use super::{Check, bf16_128, f16_64, mla};
use crate::case::{Case, Values};
use crate::data::Data;
use crate::destination::Destination;
use crate::features::{Backward, Dropout, Scales};
use crate::judge::Judge;
use crate::masks::Pattern;
use crate::staged::Staged;
use crate::{Phase, Rig, Target};

pub fn checks() -> Vec<Check<Cuda>> {
    let own = vec![
        Check::new("pitfall::wrong_stream", wrong_stream).quick(),
        Check::new("pitfall::lengths_under_replay", lengths_under_replay),
        Check::new("graph::paged_lengths", |rig| replay_cases(rig, &paged_lengths(&decoding()))).quick(),
        Check::new("graph::invariant", |rig| {
            replay_cases(rig, &paged_lengths(&Case { invariant: true, ..decoding() }))
        }),
        Check::new("graph::fp8", |rig| replay_cases(rig, &paged_lengths(&decoding().fp8(DType::E4M3, Scales::One)))),
        Check::new("graph::latent", |rig| replay_cases(rig, &paged_lengths(&mla().paged(64)))),
        Check::new("graph::sparse", |rig| replay_cases(rig, &paged_lengths(&decoding().sparse(200, 1)))),
        Check::new("graph::drafts", drafts),
        Check::new("graph::mixed_batches", mixed_batches),
        Check::new("graph::dropout_draws_a_new_mask", dropout_draws_a_new_mask),
        Check::new("graph::int8", |rig| {
            let base = bf16_128().causal().paged(16).int8(QkQuant::PerThread, DType::F16);
            replay_cases(rig, &[[333, 200], [0, 271]].map(|lens| base.kv_lens(&lens)))
        }),
        Check::new("backward::determinism_200_runs", determinism_200_runs),
        Check::new("pitfall::wrong_device", wrong_device),
        Check::new("cuda::buffers_of_another_stream", buffers_of_another_stream),
    ];
    own.into_iter().chain(hopper::checks()).collect()
}

fn with_data(case: Case) -> (Case, Data) {
    let data = Data::new(&case);
    (case, data)
}

fn wrong_stream(rig: &Rig<Cuda>) -> Result<()> {
    let case = bf16_128().causal().values(Values::Ones);
    let mut twos = Data::new(&case);
    twos.v.values.fill(2.0);
    replay(rig, &[with_data(case.clone()), (case, twos)])
}

fn lengths_under_replay(rig: &Rig<Cuda>) -> Result<()> {
    let decode = bf16_128().causal().heads(8, 2).dense(1, 1, 4096);
    replay(rig, &[4096, 17, 0, 4096].map(|len| with_data(decode.kv_lens(&[len]))))?;
    let splits = [[(300, 400), (100, 200)], [(1, 599), (399, 1)], [(0, 0), (400, 600)]];
    replay(rig, &splits.map(|lens| with_data(bf16_128().causal().ragged(&lens))))?;
    let padded = |pattern| with_data(Case { key_padding: Some(pattern), ..f16_64().dense(3, 40, 1030) });
    replay(rig, &[Pattern::Blocks, Pattern::Prefix, Pattern::Scattered].map(padded))
}

fn decoding() -> Case {
    bf16_128().causal().heads(8, 2).paged(16)
}

/// One sequence's length falls and rises. The other is a padded row, but for one step.
fn paged_lengths(base: &Case) -> [Case; 4] {
    [[4096, 0], [17, 0], [0, 700], [4096, 0]].map(|lens| base.dense(2, 1, 4096).kv_lens(&lens))
}

/// Drafts grow by several tokens a step, across a page's end, and fall back when they are rejected.
fn drafts(rig: &Rig<Cuda>) -> Result<()> {
    let base = Case { tree: true, ..bf16_128().heads(8, 2).paged(16).layout(Layout::Bsnd).dense(3, 4, 600) };
    replay_cases(rig, &[[254, 4, 0], [258, 8, 0], [262, 12, 597], [255, 5, 600]].map(|lens| base.kv_lens(&lens)))
}

/// The same tokens are a long chunk, then only decoding, then two chunks.
fn mixed_batches(rig: &Rig<Cuda>) -> Result<()> {
    let batch = |queries: [usize; 4], keys: [usize; 4]| Case {
        spare_tokens: 300 - queries.iter().sum::<usize>(),
        ..decoding().ragged(&queries.map(|q_len| (q_len, 1500))).kv_lens(&keys)
    };
    let batches = [
        batch([298, 1, 0, 1], [400, 1500, 0, 33]),
        batch([1, 1, 1, 1], [401, 1, 1100, 34]),
        batch([0, 130, 5, 165], [401, 130, 1105, 199]),
    ];
    replay_cases(rig, &batches)
}

fn dropout_draws_a_new_mask(rig: &Rig<Cuda>) -> Result<()> {
    let at_offset = |base: &Case, offset| Case {
        dropout: Some(Dropout { probability: 0.5, state: [7.0, offset] }),
        ..base.clone()
    };
    let forward = bf16_128().causal().dense(1, 65, 65).values(Values::IdentityV);
    [forward.backward(), forward]
        .iter()
        .try_for_each(|base| replay_cases(rig, &[0.0, 4.0].map(|offset| at_offset(base, offset))))
}

fn determinism_200_runs(rig: &Rig<Cuda>) -> Result<()> {
    let backward = Some(Backward { deterministic: true, ..Backward::default() });
    for target in &rig.targets {
        // The simple kernels are a hundred times slower.
        let tokens = if target.implementation == Implementation::Reference { 128 } else { 2048 };
        let case = Case { backward, ..f16_64().heads(16, 2).dense(1, tokens, tokens) };
        rig.require_same_bits(target, &case, &rig.after_forward(target, &case)?, 100)?;
    }
    Ok(())
}

fn replay_cases(rig: &Rig<Cuda>, cases: &[Case]) -> Result<()> {
    replay(rig, &cases.iter().cloned().map(with_data).collect::<Vec<_>>())
}

/// Captures the first case on a new stream. Then it puts each case's data in the same buffers, and replays.
fn replay(rig: &Rig<Cuda>, cases: &[(Case, Data)]) -> Result<()> {
    for target in &rig.targets {
        let target = Target { device: on_capturable_stream(&target.device)?, ..target.clone() };
        let (device, (case, data)) = (&target.device, &cases[0]);
        let mut staged = Staged::new(device, case, data)?;
        let plan = rig.plan(&target, case, data, &staged)?;
        let mut destination = Destination::new(device, case, data, &plan)?;
        let graph = capture(device, || destination.run(device, &plan, &staged))?;
        for (case, data) in cases {
            let label = format!("{} {case} replayed", plan.kernel_name());
            staged.overwrite(device, &Staged::new(device, case, data)?)?;
            (rig.observer)(Phase::Device, &label);
            graph.launch()?;
            device.synchronize()?;
            (rig.observer)(Phase::Host, &label);
            Judge::new(case, data).check(&destination.read(device)?).context(label)?;
        }
    }
    Ok(())
}

pub(super) fn on_capturable_stream(device: &Cuda) -> Result<Cuda> {
    let context = CudaContext::new(device.stream().context().ordinal())?;
    // SAFETY: every buffer made from here on is used on one stream. A capture can't wait for outside events.
    unsafe { context.disable_event_tracking() };
    Ok(Cuda::from_stream(context.new_stream()?)?)
}

/// The driver refuses a wait during a capture, and an allocation or a copy would show as a node.
pub(super) fn capture(device: &Cuda, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    device.stream().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let enqueued = work();
    let graph = device.stream().end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    enqueued?;
    let graph = graph?.context("nothing was captured")?;
    let mut nodes = [std::ptr::null_mut(); 64];
    let mut count = nodes.len();
    // SAFETY: the graph exists, and the driver writes at most `count` nodes.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut count) }.result()?;
    ensure!(count > 0, "the work went to another stream");
    for &node in nodes.iter().take(count) {
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the node is one of the graph's.
        unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result()?;
        let allowed = [CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL, CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET];
        ensure!(allowed.contains(&kind), "a run enqueued a {kind:?}");
    }
    Ok(graph)
}

/// A second context on the same GPU stands for a second GPU.
fn wrong_device(rig: &Rig<Cuda>) -> Result<()> {
    let (case, data) = with_data(bf16_128().causal());
    for target in &rig.targets {
        let device = &target.device;
        let other = in_new_context(device)?;
        let (ours, theirs) = (Staged::new(device, &case, &data)?, Staged::new(&other, &case, &data)?);
        let plan = rig.plan(target, &case, &data, &ours)?;
        let mut destination = Destination::new(device, &case, &data, &plan)?;
        let refusal = destination.run(device, &plan, &theirs).err().context("it took another context's tensors")?;
        ensure!(crate::rig::is_kind(&refusal, ErrorKind::Invalid) && refusal.to_string().contains("GPU"), refusal);

        other.stream().context().bind_to_thread()?;
        destination.run(device, &plan, &ours)?;
        Judge::new(&case, &data).check(&destination.read(device)?).context("with another context current")?;
    }
    Ok(())
}

/// cudarc has a call for this only with some versions of the toolkit, and every driver has this entry point.
fn in_new_context(device: &Cuda) -> Result<Cuda> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    let (known, mut created) = (device.stream().context(), std::ptr::null_mut());
    // SAFETY: the driver is already loaded, the signature is that of `cuda.h`, and nothing else owns the new context.
    let context = unsafe {
        let driver = libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" })?;
        driver.get::<Create>("cuCtxCreate_v2")?(&mut created, 0, known.cu_device()).result()?;
        CudaContext::from_raw_context(known.ordinal(), known.cu_device(), created)?
    };
    Ok(Cuda::from_stream(context.default_stream())?)
}

/// The output is read on its own stream, which must wait for the run on the other.
fn buffers_of_another_stream(rig: &Rig<Cuda>) -> Result<()> {
    let (case, data) = with_data(bf16_128().causal().heads(8, 2).dense(1, 2100, 2100));
    let judge = Judge::new(&case, &data);
    for target in &rig.targets {
        let context = CudaContext::new(target.device.stream().context().ordinal())?;
        let (home, worker) = (Cuda::from_stream(context.new_stream()?)?, Cuda::from_stream(context.new_stream()?)?);
        let staged = Staged::new(&home, &case, &data)?;
        let plan = rig.plan(&Target { device: worker.clone(), ..target.clone() }, &case, &data, &staged)?;
        let mut destination = Destination::new(&home, &case, &data, &plan)?;
        destination.run(&worker, &plan, &staged)?;
        judge.check(&destination.read(&home)?)?;
    }
    Ok(())
}
