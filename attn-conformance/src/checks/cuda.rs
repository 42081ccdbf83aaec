//! Streams, graphs and contexts.

use anyhow::{Context, Result, ensure};
use attnsmith::cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUgraphNodeType, CUstreamCaptureMode};
use attnsmith::cudarc::driver::{CudaContext, CudaGraph};
use attnsmith::{Cuda, Device, ErrorKind};

use super::{Check, bf16_128, f16_64};
use crate::case::{Case, Values};
use crate::data::Data;
use crate::judge::Judge;
use crate::masks::Pattern;
use crate::staged::{Destination, Staged};
use crate::{Phase, Rig, Target};

pub fn checks() -> Vec<Check<Cuda>> {
    vec![
        Check::new("pitfall::wrong_stream", wrong_stream).quick(),
        Check::new("pitfall::lengths_under_replay", lengths_under_replay),
        Check::new("pitfall::wrong_device", wrong_device),
        Check::new("cuda::buffers_of_another_stream", buffers_of_another_stream),
    ]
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

/// Captures the first case on a new stream. Then it puts each case's data in the same buffers, and replays.
fn replay(rig: &Rig<Cuda>, cases: &[(Case, Data)]) -> Result<()> {
    for target in &rig.targets {
        let context = CudaContext::new(target.device.stream().context().ordinal())?;
        // SAFETY: every buffer made from here on is used on one stream. A capture can't wait for outside events.
        unsafe { context.disable_event_tracking() };
        let target = Target { device: Cuda::from_stream(context.new_stream()?)?, ..target.clone() };
        let (device, (case, data)) = (&target.device, &cases[0]);
        let mut staged = Staged::new(device, case, data)?;
        let plan = rig.plan(&target, case, data, &staged.inputs()?)?;
        let mut destination = Destination::new(device, case, &plan)?;
        let graph = capture(device, || destination.run(device, &plan, &staged.inputs()?))?;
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

/// The driver refuses a wait during a capture, and an allocation or a copy would show as a node.
fn capture(device: &Cuda, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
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
        let plan = rig.plan(target, &case, &data, &ours.inputs()?)?;
        let mut destination = Destination::new(device, &case, &plan)?;
        let refusal =
            destination.run(device, &plan, &theirs.inputs()?).err().context("it took another context's tensors")?;
        ensure!(crate::rig::is_kind(&refusal, ErrorKind::Invalid) && refusal.to_string().contains("GPU"), refusal);

        other.stream().context().bind_to_thread()?;
        destination.run(device, &plan, &ours.inputs()?)?;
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
        let plan = rig.plan(&Target { device: worker.clone(), ..target.clone() }, &case, &data, &staged.inputs()?)?;
        let mut destination = Destination::new(&home, &case, &plan)?;
        destination.run(&worker, &plan, &staged.inputs()?)?;
        judge.check(&destination.read(&home)?)?;
    }
    Ok(())
}
