//! A run is captured once, and replayed while the lengths, the tables and dropout's state change on the device.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use attn_npu::Cann;
use attn_npu::acl::{ACL_MODEL_RI_CAPTURE_MODE_GLOBAL, Acl, Handle};
use attnsmith::{Device, Layout, Npu};

use crate::case::Case;
use crate::checks::{Check, bf16_128, mla};
use crate::data::Data;
use crate::destination::Destination;
use crate::features::Dropout;
use crate::judge::Judge;
use crate::staged::Staged;
use crate::{Phase, Rig, Target};

pub fn checks(cann: &Cann) -> Vec<Check<Npu>> {
    let paged = bf16_128().causal().heads(4, 1).paged(16);
    // Long enough for the keys to be split. The second sequence is mostly a padded row.
    let decoding = |base: Case| [[1100, 0], [17, 0], [0, 300]].map(|lens| base.dense(2, 1, 1100).kv_lens(&lens));
    let drafts = Case { tree: true, ..paged.layout(Layout::Bsnd).dense(2, 5, 300) };
    let mixed =
        [([68, 1, 1], [100, 300, 9]), ([1, 1, 0], [101, 0, 9]), ([0, 30, 40], [5, 30, 270])].map(|(queries, keys)| {
            let batch = paged.ragged(&queries.map(|q_len| (q_len, 300))).kv_lens(&keys);
            Case { spare_tokens: 70 - queries.iter().sum::<usize>(), ..batch }
        });
    let training = [0.0, 1.0, 2.0].map(|offset| Case {
        dropout: Some(Dropout { probability: 0.5, state: [3.0, offset] }),
        ..bf16_128().causal().dense(1, 65, 65).backward()
    });
    let subjects = [
        ("decode", decoding(paged.clone())),
        ("latent", decoding(mla().paged(64))),
        ("sparse", decoding(paged.sparse(70, 1))),
        ("drafts", [[254, 5], [259, 0], [256, 300]].map(|lens| drafts.kv_lens(&lens))),
        ("mixed_batches", mixed),
        ("backward_with_dropout", training),
    ];
    let check = |(name, cases): (&str, [Case; 3])| {
        let cann = cann.clone();
        Check::new(format!("npu::graph_{name}"), move |rig| {
            replay(rig, &Acl::load(&cann).map_err(anyhow::Error::msg)?, &cases)
        })
    };
    subjects.map(check).into()
}

/// ACL refuses a wait, an allocation and a copy from the host during a capture.
fn replay(rig: &Rig<Npu>, acl: &Acl, cases: &[Case]) -> Result<()> {
    let succeed = |code: c_int| {
        ensure!(code == 0, "ACL error {code}: {}", acl.recent_error());
        Ok(())
    };
    let (mut stream, mut graph): (Handle, Handle) = (null_mut(), null_mut());
    rig.targets[0].device.synchronize()?;
    // SAFETY: that call made the NPU current. The stream is never destroyed, and all the work below goes to it.
    let device = unsafe {
        succeed((acl.aclrtCreateStream)(&mut stream))?;
        &rig.targets[0].device.with_raw_stream(stream.expose_provenance())
    };
    let (target, first) = (Target { device: device.clone(), ..rig.targets[0].clone() }, Data::new(&cases[0]));
    let mut staged = Staged::new(device, &cases[0], &first)?;
    let plan = rig.plan(&target, &cases[0], &first, &staged)?;
    let mut destination = Destination::new(device, &cases[0], &first, &plan)?;
    // SAFETY: the stream exists, and the last call writes one handle.
    unsafe {
        succeed((acl.aclmdlRICaptureBegin)(stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL))?;
        let enqueued = destination.run(device, &plan, &staged);
        enqueued.and(succeed((acl.aclmdlRICaptureEnd)(stream, &mut graph)))?;
    }
    for case in cases {
        let (data, label) = (Data::new(case), format!("{} {case} replayed", plan.kernel_name()));
        staged.overwrite(device, &Staged::new(device, case, &data)?)?;
        (rig.observer)(Phase::Device, &label);
        // SAFETY: the graph's buffers are those of `staged` and `destination`, which outlive the wait below.
        succeed(unsafe { (acl.aclmdlRIExecuteAsync)(graph, stream) })?;
        let written = destination.read(device)?;
        (rig.observer)(Phase::Host, &label);
        Judge::new(case, &data).check(&written).context(label)?;
    }
    // SAFETY: the graph has finished.
    succeed(unsafe { (acl.aclmdlRIDestroy)(graph) })
}
