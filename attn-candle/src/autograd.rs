//! Ties a call's results into candle's graph.
//!
//! A custom op has three inputs and one output. So each result gets two nodes: a carrier that takes Q, K and V, and
//! one that takes the carrier, the sinks and the mask. The second runs the backward pass, and leaves the first its share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{CpuStorage, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor, bail};

use crate::attention::with_usable_rows;
use crate::call::{Call, Role, Upstream};
use crate::memory::Fresh;

/// The gradients of Q, K and V on their way to the carrier. Several threads may go back through one graph.
type Handover = Arc<Mutex<HashMap<ThreadId, [Tensor; 3]>>>;

/// What a node needs to go back through.
enum Back {
    Carrier,
    Out { call: Arc<Call>, lse: Tensor },
    Lse { call: Arc<Call>, out: Tensor },
}

struct Node {
    /// Computed already, and taken when the op is applied.
    value: Mutex<Option<Fresh<Storage>>>,
    back: Back,
    handover: Handover,
}

/// The output, and the LSE if it is wanted. Where no input is learnt, nothing is kept for a backward pass.
pub fn apply(call: Call, with_lse: bool) -> Result<(Tensor, Option<Tensor>)> {
    let has_biases = [Role::Sinks, Role::Mask].iter().any(|&role| call.learnt(role).is_some());
    if !has_biases && !call.qkv.iter().any(Tensor::track_op) {
        require_constant_slopes(&call)?;
        return call.forward(with_lse).map(|(out, lse)| (out.into_tensor(), lse));
    }
    let (call, (out, lse)) = call.forward(true).map(|results| (Arc::new(call), results))?;
    let lse = lse.expect("it was asked for");
    let out = attach(&call, out, Back::Out { call: call.clone(), lse: lse.clone() })?;
    let lse = with_lse.then(|| attach(&call, copy(&lse)?, Back::Lse { call: call.clone(), out: out.detach() }));
    Ok((out, lse.transpose()?))
}

/// Otherwise their gradient would be left out without a word.
fn require_constant_slopes(call: &Call) -> Result<()> {
    match call.learnt(Role::AlibiSlopes) {
        Some(_) => bail!("`alibi_slopes` needs a gradient, but has none; detach it, or learn an additive mask"),
        None => Ok(()),
    }
}

fn attach(call: &Call, value: Fresh<Storage>, back: Back) -> Result<Tensor> {
    let ([q, k, v], handover) = (&call.qkv, Handover::default());
    let node = |value, back| Node { value: Mutex::new(Some(value)), back, handover: handover.clone() };
    let carrier = q.apply_op3(k, v, node(copy(&Tensor::zeros((), DType::F32, q.device())?)?, Back::Carrier))?;
    let [sinks, mask] = [Role::Sinks, Role::Mask].map(|role| call.learnt(role).unwrap_or(&carrier));
    carrier.apply_op3(sinks, mask, node(value, back))
}

/// Of a tensor that is the whole of its storage.
fn copy(tensor: &Tensor) -> Result<Fresh<Storage>> {
    let (storage, layout) = tensor.storage_and_layout();
    Ok(Fresh { storage: storage.try_clone(layout)?, shape: tensor.shape().clone() })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "attnsmith"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match lock(&self.value).take() {
            Some(Fresh { storage: Storage::Cpu(storage), shape }) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on its value's device"),
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        match lock(&self.value).take() {
            Some(Fresh { storage: Storage::Cuda(storage), shape }) => Ok((storage, shape)),
            _ => unreachable!("a node is applied once, on its value's device"),
        }
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        value: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (call, upstream) = match &self.back {
            Back::Carrier => {
                let handed = lock(&self.handover).remove(&thread::current().id());
                let [q, k, v] = handed.expect("only the result's node leads to the carrier");
                return Ok((
                    first.track_op().then_some(q),
                    second.track_op().then_some(k),
                    third.track_op().then_some(v),
                ));
            }
            Back::Out { call, lse } => {
                (call, Upstream { out: value, lse, grad_out: with_usable_rows(gradient)?, grad_lse: None })
            }
            Back::Lse { call, out } => (
                call,
                Upstream { out, lse: value, grad_out: out.zeros_like()?, grad_lse: Some(gradient.contiguous()?) },
            ),
        };
        require_constant_slopes(call)?;
        let (qkv, [sinks, mask]) = call.backward(&upstream)?;
        if first.track_op() {
            lock(&self.handover).insert(thread::current().id(), qkv);
        }
        Ok((Some(first.zeros_like()?), sinks, mask.map(|mask| mask.to_dtype(third.dtype())).transpose()?))
    }
}
