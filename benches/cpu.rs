//! The CPU kernel on model shapes, and under masks. Throughput counts the floating-point operations of visible scores.

use attnsmith::{Cpu, Element, Inputs, Kernels, Options, Outputs, Result, Tensor, Workspace, bf16};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

#[derive(Clone, Copy)]
struct Shape {
    batch: usize,
    q_heads: usize,
    kv_heads: usize,
    q_len: usize,
    kv_len: usize,
    dim: usize,
}

const LLAMA: Shape = Shape { batch: 1, q_heads: 8, kv_heads: 2, q_len: 2048, kv_len: 2048, dim: 128 };
const SMOLLM2: Shape = Shape { batch: 1, q_heads: 9, kv_heads: 3, q_len: 1024, kv_len: 1024, dim: 64 };
const BERT: Shape = Shape { batch: 2, q_heads: 12, kv_heads: 12, q_len: 512, kv_len: 512, dim: 64 };

struct Problem {
    name: &'static str,
    shape: Shape,
    options: Options,
    /// Whether a query sees a key, for a boolean mask.
    mask: Option<fn(usize, usize) -> bool>,
    /// The share of scores that are visible.
    density: f64,
}

fn problems() -> [Problem; 10] {
    let plain = |name, shape| Problem { name, shape, options: Options::new(), mask: None, density: 1.0 };
    let causal =
        |name, shape, options: Options| Problem { options: options.causal(true), density: 0.5, ..plain(name, shape) };
    [
        causal("prefill/smollm2-s1024", SMOLLM2, Options::new()),
        causal("prefill/llama-s2048", LLAMA, Options::new()),
        plain("prefill/bert-s512", BERT),
        plain("prefill/dim80-s512", Shape { dim: 80, ..BERT }),
        plain("decode/llama-k8192", Shape { q_heads: 32, kv_heads: 8, q_len: 1, kv_len: 8192, ..LLAMA }),
        plain("decode/smollm2-b8-k1024", Shape { batch: 8, q_len: 1, ..SMOLLM2 }),
        causal("variants/softcap", LLAMA, Options::new().softcap(50.0)),
        Problem { density: 15.0 / 128.0, ..causal("variants/window256", LLAMA, Options::new().window_left(255)) },
        Problem { mask: Some(|q, k| q / 256 == k / 256), density: 1.0 / 8.0, ..plain("variants/documents", LLAMA) },
        Problem { mask: Some(|q, k| (q + k) % 2 == 0), density: 0.5, ..plain("variants/checkerboard", LLAMA) },
    ]
}

fn measure<T: Element>(criterion: &mut Criterion, problem: &Problem, convert: fn(f32) -> T) -> Result<()> {
    let (cpu, Shape { batch, q_heads, kv_heads, q_len, kv_len, dim }) = (Cpu::new(), problem.shape);
    let tensor = |heads, len, step: f32| {
        let data: Vec<T> = (0..batch * heads * len * dim).map(|at| convert((at as f32 * step).sin())).collect();
        Tensor::from_slice(&cpu, &data, &[batch, heads, len, dim])
    };
    let (q, k, v) = (tensor(q_heads, q_len, 0.7)?, tensor(kv_heads, kv_len, 1.3)?, tensor(kv_heads, kv_len, 2.1)?);
    let flags =
        problem.mask.map(|sees| (0..q_len * kv_len).map(|at| sees(at / kv_len, at % kv_len)).collect::<Vec<_>>());
    let mask = flags.map(|flags| Tensor::from_slice(&cpu, &flags, &[q_len, kv_len])).transpose()?;
    let inputs = mask.iter().map(Tensor::view).fold(Inputs::new(q.view(), k.view(), v.view()), Inputs::mask);
    let plan = Kernels::builtin().plan(&cpu, &problem.options, &inputs)?;
    let mut out = Tensor::<_, T>::zeros(&cpu, plan.out_shape())?;
    let mut workspace = Workspace::new(&cpu, plan.workspace_bytes())?;

    let operations = (4 * batch * q_heads * q_len * kv_len * dim) as f64 * problem.density;
    let mut group = criterion.benchmark_group(problem.name);
    group.sample_size(20).throughput(Throughput::Elements(operations as u64));
    group.bench_function(T::DTYPE.to_string(), |bencher| {
        bencher.iter(|| plan.run(&cpu, &inputs, Outputs::new(out.view_mut()), &mut workspace).expect("it was planned"));
    });
    group.finish();
    Ok(())
}

fn forward(criterion: &mut Criterion) {
    for problem in problems() {
        let both = measure(criterion, &problem, |x| x).and_then(|()| measure(criterion, &problem, bf16::from_f32));
        both.expect("the problem is valid");
    }
}

criterion_group!(benches, forward);
criterion_main!(benches);
