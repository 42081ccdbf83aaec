//! Times the steps around attention on a GPU, at the sizes of Llama 3 8B: `cargo bench --features cuda --bench steps`.
//!
//! Each time is that of one layer in a graph of 32. Their tensors are far larger than the L2 cache, so it is cold.
//! On Hopper an E5M2 projection asks for its weights while the one before it runs, which a model's norm may not allow.

use std::error::Error;

use attnsmith::cudarc::driver::CudaContext;
use attnsmith::cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use attnsmith::steps::{
    Append, Destination, Merge, PackedWeights, Partial, Project, ProjectAppend, Rope, Steps, WeightFormat, Weights,
};
use attnsmith::{Cuda, DType, Kernels, Layout, Tensor, bf16};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const LAYERS: usize = 32;
const REPLAYS: usize = 41;
const HIDDEN: usize = 4096;
const Q_HEADS: usize = 32;
const KV_HEADS: usize = 8;
const DIM: usize = 128;
const ROWS: usize = (Q_HEADS + 2 * KV_HEADS) * DIM;
const PREFILL: usize = 8192;

fn main() -> Result {
    let context = CudaContext::new(0)?;
    // SAFETY: every buffer is used on one stream. A capture can't wait for outside events.
    unsafe { context.disable_event_tracking() };
    let steps = Kernels::builtin().steps(&Cuda::from_stream(context.new_stream()?)?)?;
    println!("{:?}", steps.device());
    for format in [WeightFormat::Int4(32), WeightFormat::Int4(64), WeightFormat::E5M2] {
        decode(&steps, format)?;
    }
    prefill(&steps, DType::Bf16)?;
    prefill(&steps, DType::E4M3)?;
    merge(&steps)
}

/// Prints the median time of a layer, and the rate at which it moves `bytes`.
fn time(cuda: &Cuda, name: &str, bytes: usize, layer: impl FnMut(usize) -> Result) -> Result {
    let (stream, timed) = (cuda.stream(), Some(CUevent_flags::CU_EVENT_DEFAULT));
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    (0..LAYERS).try_for_each(layer)?;
    let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let (graph, mut events) = (graph.ok_or("nothing was captured")?, vec![stream.record_event(timed)?]);
    for _ in 0..REPLAYS {
        graph.launch()?;
        events.push(stream.record_event(timed)?);
    }
    let mut times = events.windows(2).map(|pair| Ok(pair[0].elapsed_ms(&pair[1])?)).collect::<Result<Vec<f32>>>()?;
    times.sort_by(f32::total_cmp);
    let micros = times[REPLAYS / 2] * 1e3 / LAYERS as f32;
    println!("{name:<48} {micros:7.2} us {:6.0} GB/s", bytes as f32 / micros / 1e3);
    Ok(())
}

fn noise(len: usize) -> impl Iterator<Item = f32> {
    (0..len as u32).map(|at| at.wrapping_mul(0x9e37_79b9).cast_signed() as f32 / 2f32.powi(31))
}

fn random(cuda: &Cuda, shape: &[usize]) -> Result<Tensor<Cuda, bf16>> {
    Ok(Tensor::from_slice(cuda, &noise(shape.iter().product()).map(bf16::from_f32).collect::<Vec<_>>(), shape)?)
}

/// A cache, and the rotary tables and the lists of some new tokens.
struct Cache {
    kv: [Tensor<Cuda>; 2],
    tables: [Tensor<Cuda, bf16>; 2],
    scale: Tensor<Cuda, f32>,
    places: Tensor<Cuda, i32>,
}

impl Cache {
    fn new(cuda: &Cuda, dtype: DType, tokens: usize) -> Result<Self> {
        let pages = || Tensor::zeros_of(cuda, dtype, &[PREFILL / 16, 16, KV_HEADS, DIM]);
        Ok(Self {
            kv: [pages()?, pages()?],
            tables: [random(cuda, &[PREFILL, DIM / 2])?, random(cuda, &[PREFILL, DIM / 2])?],
            scale: Tensor::from_slice(cuda, &[0.01], &[1])?,
            places: Tensor::from_slice(cuda, &(0..tokens as i32).collect::<Vec<_>>(), &[tokens])?,
        })
    }

    fn borrow(&mut self) -> (Destination<'_, Cuda>, Rope<'_, Cuda>) {
        let Self { kv: [k, v], tables: [cos, sin], scale, places } = self;
        let (is_fp8, to) = (k.dtype().is_fp8(), Destination::new(k.view_mut(), v.view_mut(), places.view()));
        (
            if is_fp8 { to.scales(scale.view(), scale.view()) } else { to },
            Rope::new(cos.view(), sin.view(), places.view()),
        )
    }
}

/// Turns and appends the tokens of `qkv`, which is `[tokens, ROWS]`.
fn append(steps: &Steps<Cuda>, qkv: &Tensor<Cuda, bf16>, q_out: &mut Tensor<Cuda, bf16>, cache: &mut Cache) -> Result {
    let heads = |first: usize, heads| qkv.view().restride(first * DIM, &[qkv.shape()[0], heads, DIM], &[ROWS, DIM, 1]);
    let (to, rope) = cache.borrow();
    let step = Append::new(heads(Q_HEADS, KV_HEADS)?, heads(Q_HEADS + KV_HEADS, KV_HEADS)?, to);
    Ok(steps.run(step.rope(rope).queries(heads(0, Q_HEADS)?, q_out.view_mut()))?)
}

fn decode(steps: &Steps<Cuda>, format: WeightFormat) -> Result {
    let cuda = steps.device();
    let packed = PackedWeights::new(cuda, &noise(DIM * HIDDEN).collect::<Vec<_>>(), [DIM, HIDDEN], format)?;
    // One head's weights, repeated for every head.
    let whole = |head: &Tensor<Cuda>| -> Result<Vec<Tensor<Cuda>>> {
        let (bytes, shape) = (head.to_bytes()?.repeat(ROWS / DIM), [&[ROWS], &head.shape()[1..]].concat());
        (0..LAYERS).map(|_| Ok(Tensor::from_bytes(cuda, head.dtype(), &bytes, &shape)?)).collect()
    };
    let (codes, scales) = (whole(packed.codes())?, whole(packed.scales())?);
    let bytes = [&codes[0], &scales[0]].map(|part| part.shape().iter().product::<usize>() * part.dtype().size());
    let weights = |layer: usize| -> Result<Weights<'_, Cuda>> {
        let (codes, scales) = (codes[layer].view(), scales[layer].view());
        Ok(match format {
            WeightFormat::E5M2 => Weights::e5m2(codes.typed()?, Some(scales.typed()?)),
            _ => Weights::int4(codes.typed()?, scales.typed()?),
        })
    };
    let (hidden, mut qkv, mut q) =
        (random(cuda, &[1, HIDDEN])?, random(cuda, &[1, ROWS])?, random(cuda, &[1, Q_HEADS, DIM])?);
    let (mut cache, bytes) = (Cache::new(cuda, DType::Bf16, 1)?, bytes[0] + bytes[1]);
    time(cuda, &format!("{format:?}: fused"), bytes, |layer| {
        let (to, rope) = cache.borrow();
        Ok(steps.run(ProjectAppend::new(hidden.view(), weights(layer)?, q.view_mut(), to).rope(rope))?)
    })?;
    time(cuda, &format!("{format:?}: projection, then RoPE and append"), bytes, |layer| {
        steps.run(Project::new(hidden.view(), weights(layer)?, qkv.view_mut()))?;
        append(steps, &qkv, &mut q, &mut cache)
    })
}

fn prefill(steps: &Steps<Cuda>, dtype: DType) -> Result {
    let cuda = steps.device();
    let (qkv, mut q) = (random(cuda, &[PREFILL, ROWS])?, Tensor::zeros(cuda, &[PREFILL, Q_HEADS, DIM])?);
    let mut cache = Cache::new(cuda, dtype, PREFILL)?;
    let bytes = PREFILL * (2 * ROWS + 2 * Q_HEADS * DIM + 2 * KV_HEADS * DIM * dtype.size());
    time(cuda, &format!("RoPE and append of {PREFILL} tokens to {dtype}"), bytes, |_| {
        append(steps, &qkv, &mut q, &mut cache)
    })
}

fn merge(steps: &Steps<Cuda>) -> Result {
    let (cuda, shape, lse_shape) = (steps.device(), [PREFILL, Q_HEADS, DIM], [Q_HEADS, PREFILL]);
    let (part, mut out) = (random(cuda, &shape)?, Tensor::<_, bf16>::zeros(cuda, &shape)?);
    let (part_lse, mut lse) = (Tensor::zeros(cuda, &lse_shape)?, Tensor::zeros(cuda, &lse_shape)?);
    time(cuda, &format!("merge of {PREFILL} tokens"), 3 * PREFILL * Q_HEADS * (2 * DIM + 4), |_| {
        let part = Partial::new(part.view(), part_lse.view());
        Ok(steps.run(Merge::in_place(Layout::Tnd, part, out.view_mut(), lse.view_mut()))?)
    })
}
