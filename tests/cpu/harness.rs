//! One problem, run on each CPU path and judged by the f64 reference.

use attn_reference::{Attention, First, Precision, Query, Rows, Sequence, Site};
use attnsmith::{
    Align, Cpu, DType, Device, Inputs, Kernels, Layout, Options, Outputs, Tensor, View, Workspace, bf16, f16,
};

pub const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// Sizes and built-in options. Tensors are TND if `ragged` is given, and BNSD otherwise.
#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub batch: usize,
    /// Of Q, and of K and V.
    pub heads: [usize; 2],
    pub lens: [usize; 2],
    /// Of Q and K, and of V.
    pub dims: [usize; 2],
    /// Each sequence's queries and keys.
    pub ragged: Option<Vec<[usize; 2]>>,
    pub kv_lens: Option<Vec<i32>>,
    pub causal: bool,
    pub first: Option<i32>,
    pub window: [Option<usize>; 2],
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub alibi: bool,
    pub sinks: Option<Vec<f32>>,
    pub probs: bool,
}

/// What a case can't say: other tensors and options, and their meaning for the reference.
#[derive(Default)]
pub struct Extras<'a> {
    pub options: Options,
    pub kernels: Option<Kernels>,
    pub mask: Option<View<'a, Cpu>>,
    pub key_padding: Option<View<'a, Cpu, bool>>,
    pub params: Vec<(&'a str, attnsmith::Argument<'a, Cpu>)>,
    pub visible: Option<&'a (dyn Fn(Site) -> bool + Sync)>,
    pub score: Option<&'a (dyn Fn(Site, f64) -> f64 + Sync)>,
    pub bias: Option<&'a (dyn Fn(Site) -> f64 + Sync)>,
    /// The keys, by sequence and position, whose K and V are NaN. Those past `kv_lens` always are.
    pub poisoned: Option<&'a dyn Fn(usize, usize) -> bool>,
}

#[derive(Debug, PartialEq)]
pub struct Results {
    pub kernel: String,
    pub out: Vec<f32>,
    pub lse: Vec<f32>,
    pub probs: Vec<f32>,
}

/// Values in [-2, 2) that depend only on the seed.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 22) as f32 - 2.0
    };
    (0..len).map(|_| next()).collect()
}

pub fn tensor(dtype: DType, data: &[f32], shape: &[usize]) -> Tensor<Cpu> {
    let bytes: Vec<u8> = match dtype {
        DType::F16 => data.iter().flat_map(|&x| f16::from_f32(x).to_ne_bytes()).collect(),
        DType::Bf16 => data.iter().flat_map(|&x| bf16::from_f32(x).to_ne_bytes()).collect(),
        _ => data.iter().flat_map(|x| x.to_ne_bytes()).collect(),
    };
    Tensor::from_bytes(&Cpu::new(), dtype, &bytes, shape).unwrap()
}

pub fn floats(tensor: &Tensor<Cpu>) -> Vec<f32> {
    let bytes = tensor.to_bytes().unwrap();
    match tensor.dtype() {
        DType::F16 => bytes.as_chunks().0.iter().map(|&x| f16::from_ne_bytes(x).to_f32()).collect(),
        DType::Bf16 => bytes.as_chunks().0.iter().map(|&x| bf16::from_ne_bytes(x).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&x| f32::from_ne_bytes(x)).collect(),
    }
}

fn nans(dtype: DType, shape: &[usize]) -> Tensor<Cpu> {
    tensor(dtype, &vec![f32::NAN; shape.iter().product()], shape)
}

fn list<T: attnsmith::Element>(values: &[T]) -> View<'_, Cpu, T> {
    View::new(values, &[values.len()]).unwrap()
}

impl Case {
    /// Plain f32 attention for one sequence.
    pub fn new(heads: [usize; 2], lens: [usize; 2], dim: usize) -> Self {
        Self {
            dtype: DType::F32,
            batch: 1,
            heads,
            lens,
            dims: [dim; 2],
            ragged: None,
            kv_lens: None,
            causal: false,
            first: None,
            window: [None; 2],
            scale: None,
            softcap: None,
            alibi: false,
            sinks: None,
            probs: false,
        }
    }

    pub fn ragged(heads: [usize; 2], sequences: &[[usize; 2]], dim: usize) -> Self {
        let lens = [0, 1].map(|side| sequences.iter().map(|lens| lens[side]).sum());
        Self { batch: sequences.len(), ragged: Some(sequences.to_vec()), ..Self::new(heads, lens, dim) }
    }

    #[track_caller]
    pub fn check(&self) {
        self.check_with(&Extras::default());
    }

    /// Returns the best path's results.
    #[track_caller]
    pub fn check_with(&self, extras: &Extras<'_>) -> Results {
        let qkv = self.qkv(extras);
        let [q, k, v] = qkv.each_ref().map(floats);
        let slopes = attnsmith::alibi_slopes(self.heads[0]);
        let [q_rows, k_rows, v_rows] =
            [(&q, 0), (&k, 1), (&v, 2)].map(|(data, which)| self.rows(data, qkv[which].shape()));
        let plain = Attention::new(q_rows, k_rows, v_rows);
        let attention = Attention {
            sequences: self.sequences(),
            first: self.first.map_or(First::BottomRight, First::At),
            scale: self.scale.map_or(plain.scale, f64::from),
            softcap: self.softcap.map(f64::from),
            alibi_slopes: self.alibi.then_some(&slopes),
            causal: self.causal,
            window_left: self.window[0],
            window_right: self.window[1],
            sinks: self.sinks.as_deref(),
            keep_probs: self.probs,
            visible: extras.visible,
            score: extras.score,
            bias: extras.bias,
            ..plain
        };
        let precision = match self.dtype {
            DType::F16 => Precision::F16,
            DType::Bf16 => Precision::Bf16,
            _ => Precision::F32,
        };
        let expected = attention.expect(attention.queries(), precision);
        let mut best = None;
        for cpu in Cpu::paths() {
            let got = self.run(&cpu, &qkv, extras);
            let out = self.rows(&got.out, &self.shape(0, self.dims[1]));
            let row = |at: Query| attention.sequences[at.batch].queries.start + at.q_idx;
            let batch = |at: Query| if self.ragged.is_some() { 0 } else { at.batch };
            let flat = |at: Query| (batch(at) * self.heads[0] + at.head) * self.lens[0] + row(at);
            let verdicts = [
                expected.check_out(|at, channel| got.out[out.offset(at.batch, at.head, row(at)) + channel]),
                expected.check_lse(|at| got.lse[flat(at)]),
                expected.check_probs(|at, key| got.probs[flat(at) * self.lens[1] + key]),
            ];
            if let Some(error) = verdicts.into_iter().find_map(Result::err) {
                panic!("{} on {}: {error}\n{self:?}", got.kernel, cpu.name());
            }
            assert!(got.probs.iter().all(|weight| !weight.is_nan()), "a weight is unwritten: {self:?}");
            best = Some(got);
        }
        best.expect("there is a portable path")
    }

    pub fn qkv(&self, extras: &Extras<'_>) -> [Tensor<Cpu>; 3] {
        [(0, self.dims[0], 1), (1, self.dims[0], 2), (1, self.dims[1], 3)].map(|(side, dim, seed)| {
            let shape = self.shape(side, dim);
            let mut data = noise(seed, shape.iter().product());
            let layout = data.clone();
            let rows = self.rows(&layout, &shape);
            for (batch, (room, used)) in self.all_rows().iter().zip(self.sequences()).enumerate().filter(|_| side == 1)
            {
                let is_poisoned = |key| extras.poisoned.is_some_and(|poisoned| poisoned(batch, key - room.keys.start));
                for key in room.keys.clone().filter(|&key| key >= used.keys.end || is_poisoned(key)) {
                    (0..self.heads[1]).for_each(|head| data[rows.offset(batch, head, key)..][..dim].fill(f32::NAN));
                }
            }
            tensor(self.dtype, &data, &shape)
        })
    }

    /// Runs it with NaN in the outputs and in the workspace.
    pub fn run(&self, cpu: &Cpu, [q, k, v]: &[Tensor<Cpu>; 3], extras: &Extras<'_>) -> Results {
        let options = extras.options.clone().causal(self.causal).scale(self.scale).softcap(self.softcap);
        let options = options.window_left(self.window[0]).window_right(self.window[1]).return_probs(self.probs);
        let options = options.align(self.first.map_or(Align::BottomRight, Align::Offset));
        let options = options.layout(if self.ragged.is_some() { Layout::Tnd } else { Layout::Bnsd });
        let ends = self.all_rows().into_iter().map(|rows| (rows.queries.end as i32, rows.keys.end as i32));
        let (q_offsets, kv_offsets): (Vec<_>, Vec<_>) = [(0, 0)].into_iter().chain(ends).unzip();
        let slopes = attnsmith::alibi_slopes(self.heads[0]);

        let mut inputs = Inputs::new(q.view(), k.view(), v.view());
        inputs = self.ragged.iter().fold(inputs, |inputs, _| inputs.offsets(list(&q_offsets), list(&kv_offsets)));
        inputs = self.kv_lens.iter().fold(inputs, |inputs, lens| inputs.kv_lens(list(lens)));
        inputs = self.sinks.iter().fold(inputs, |inputs, sinks| inputs.sinks(list(sinks)));
        inputs = self.alibi.then(|| list(&slopes)).into_iter().fold(inputs, Inputs::alibi_slopes);
        inputs = extras.mask.into_iter().fold(inputs, Inputs::mask);
        inputs = extras.key_padding.into_iter().fold(inputs, Inputs::key_padding);
        inputs = extras.params.iter().fold(inputs, |inputs, (name, value)| inputs.param(name, value.clone()));

        let plan = extras.kernels.clone().unwrap_or_else(Kernels::builtin).plan(cpu, &options, &inputs).unwrap();
        let (mut out, mut lse) = (nans(self.dtype, plan.out_shape()), nans(DType::F32, plan.lse_shape()));
        let mut probs = plan.probs_shape().map(|shape| nans(DType::F32, shape));
        let outputs = Outputs::new(out.view_mut()).lse(lse.view_mut().typed().unwrap());
        let outputs = probs.iter_mut().fold(outputs, |outputs, probs| outputs.probs(probs.view_mut().typed().unwrap()));

        let (bytes, guard) = (plan.workspace_bytes(), 4096);
        let mut memory = vec![u8::MAX; bytes + 2 * guard];
        let start = guard - memory.as_ptr().addr() % 64;
        // SAFETY: the bytes are in `memory`, which nothing else uses until the run has returned.
        let workspace = unsafe { Workspace::from_raw(memory.as_mut_ptr().expose_provenance() + start, bytes) };
        plan.run(cpu, &inputs, outputs, &mut workspace.unwrap()).unwrap();
        let mut guards = memory[..start].iter().chain(&memory[start + bytes..]);
        assert!(guards.all(|&byte| byte == u8::MAX), "the run wrote outside its workspace: {self:?}");
        let kernel = plan.kernel_name().to_owned();
        Results { kernel, out: floats(&out), lse: floats(&lse), probs: probs.iter().flat_map(floats).collect() }
    }

    /// Of Q and the output for side 0, and of K and V for side 1.
    fn shape(&self, side: usize, dim: usize) -> Vec<usize> {
        let (heads, len) = (self.heads[side], self.lens[side]);
        if self.ragged.is_some() { vec![len, heads, dim] } else { vec![self.batch, heads, len, dim] }
    }

    fn rows<'a>(&self, data: &'a [f32], shape: &[usize]) -> Rows<'a> {
        match self.ragged {
            Some(_) => Rows::tnd(data, shape.try_into().unwrap()),
            None => Rows::bnsd(data, shape.try_into().unwrap()),
        }
    }

    /// Each sequence's rows, before `kv_lens`.
    fn all_rows(&self) -> Vec<Sequence> {
        let Some(ragged) = &self.ragged else {
            return vec![Sequence { queries: 0..self.lens[0], keys: 0..self.lens[1] }; self.batch];
        };
        let next = |last: &mut Sequence, &[queries, keys]: &[usize; 2]| {
            let (q, kv) = (last.queries.end, last.keys.end);
            *last = Sequence { queries: q..q + queries, keys: kv..kv + keys };
            Some(last.clone())
        };
        ragged.iter().scan(Sequence { queries: 0..0, keys: 0..0 }, next).collect()
    }

    fn sequences(&self) -> Vec<Sequence> {
        let mut sequences = self.all_rows();
        for (sequence, &len) in sequences.iter_mut().zip(self.kv_lens.iter().flatten()) {
            sequence.keys.end = sequence.keys.start + len as usize;
        }
        sequences
    }
}
