//! Every entry point and its gradients against attention written out in candle, in f64 on the CPU.
//!
//! The `cuda` feature adds the same tests on GPU 0, which fail without one.

use attn_candle::*;
use candle_core::{D, DType, Device, Result, Tensor, Var};

const SCALE: f32 = 0.2;
const SLOPES: [f32; 4] = [0.5, 0.25, 0.125, 0.0625];

macro_rules! on_each_device {
    ($($test:ident),+) => {$(
        mod $test {
            #[test]
            fn cpu() -> candle_core::Result<()> {
                super::$test(candle_core::Device::Cpu)
            }

            #[test]
            #[cfg(feature = "cuda")]
            fn cuda() -> candle_core::Result<()> {
                super::$test(candle_core::Device::new_cuda(0)?)
            }
        }
    )+};
}

on_each_device!(
    dense_functions,
    ragged_functions,
    masks_lengths_sinks_and_the_lse,
    offsets_and_strides_are_followed,
    only_a_bias_is_learnt,
    dropout_has_one_mask_in_both_passes,
    bad_input_is_named
);

/// Numbers in -2 to 2 that look random and depend only on the seed.
fn draw(seed: usize, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let at = |index: usize| ((index + seed * 100_003) as f64).sin().mul_add(43_758.5, 50_000.0).fract() * 4.0 - 2.0;
    let values = Tensor::from_iter((0..shape.iter().product()).map(at), &Device::Cpu)?;
    values.reshape(shape)?.to_dtype(dtype)?.to_device(device)
}

fn learnt(seed: usize, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(Var::from_tensor(&draw(seed, shape, dtype, device)?)?.into_inner())
}

/// BSND, with 4 query heads, 2 key heads, 21 queries and 70 keys.
fn qkv(dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    let kv = |seed| learnt(seed, &[2, 70, 2, 64], dtype, device);
    Ok([learnt(0, &[2, 21, 4, 64], dtype, device)?, kv(1)?, kv(2)?])
}

fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)
}

#[derive(Clone, Default)]
struct Plain {
    left: Option<usize>,
    right: Option<usize>,
    alibi: bool,
    softcap: Option<f64>,
    bias: Option<Tensor>,
    sinks: Option<Tensor>,
}

impl Plain {
    /// The output and the LSE of BSND tensors.
    fn run(&self, [q, k, v]: &[Tensor; 3]) -> Result<(Tensor, Tensor)> {
        let (q_len, kv_len) = (q.dim(1)?, k.dim(1)?);
        let by_head = Tensor::new(&[0u32, 0, 1, 1], &Device::Cpu)?;
        let bnsd = |tensor: &Tensor| exact(tensor)?.transpose(1, 2)?.contiguous();
        let (k, v) = (bnsd(k)?.index_select(&by_head, 1)?, bnsd(v)?.index_select(&by_head, 1)?);
        let mut scores = (bnsd(q)?.matmul(&k.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let by_position = (0..4 * q_len * kv_len).map(|at| {
            let (head, q_pos, kv_pos) = (at / (q_len * kv_len), at / kv_len % q_len + kv_len - q_len, at % kv_len);
            let is_hidden = self.left.is_some_and(|keys| kv_pos + keys < q_pos)
                || self.right.is_some_and(|keys| kv_pos > q_pos + keys);
            let slope = if self.alibi { f64::from(SLOPES[head]) } else { 0.0 };
            if is_hidden { f64::NEG_INFINITY } else { -slope * q_pos.abs_diff(kv_pos) as f64 }
        });
        scores = scores.broadcast_add(&Tensor::from_iter(by_position, &Device::Cpu)?.reshape((4, q_len, kv_len))?)?;
        if let Some(bias) = &self.bias {
            scores = scores.broadcast_add(&exact(bias)?)?;
        }
        let mut sum = scores.exp()?.sum_keepdim(D::Minus1)?;
        if let Some(sinks) = &self.sinks {
            sum = sum.broadcast_add(&exact(sinks)?.exp()?.reshape((4, 1, 1))?)?;
        }
        Ok((scores.exp()?.broadcast_div(&sum)?.matmul(&v)?.transpose(1, 2)?, sum.log()?.squeeze(3)?))
    }
}

/// Each element is within a few rounding steps of the largest value, 2.
#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) -> Result<()> {
    assert_within(got, want, 1.0)
}

#[track_caller]
fn assert_within(got: &Tensor, want: &Tensor, factor: f64) -> Result<()> {
    assert_eq!(got.dims(), want.dims());
    let allowed = match got.dtype() {
        DType::BF16 => 2e-2,
        DType::F16 => 2.5e-3,
        _ => 2e-5,
    };
    let errors = (exact(got)? - want)?.abs()?.flatten_all()?.to_vec1::<f64>()?;
    assert_eq!(errors.iter().find(|error| error.is_nan() || **error > factor * allowed), None);
    Ok(())
}

/// The results are close, and so are the gradients of a weighted sum of them, for each of `variables`.
#[track_caller]
fn assert_trains(got: &[&Tensor], want: &[&Tensor], variables: &[Tensor]) -> Result<()> {
    let gradients = |results: &[&Tensor]| {
        let term = |result: &&Tensor| {
            (exact(result)? * exact(&draw(9, result.dims(), DType::BF16, &Device::Cpu)?)?)?.sum_all()
        };
        Tensor::stack(&results.iter().map(term).collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.backward()
    };
    got.iter().zip(want).try_for_each(|(got, want)| assert_close(got, want))?;
    let (got, want) = (gradients(got)?, gradients(want)?);
    for variable in variables {
        let want = exact(want.get(variable).expect("the reference uses it"))?;
        let largest = want.abs()?.max_all()?.to_scalar::<f64>()?;
        assert!(largest > 1e-3);
        assert_within(got.get(variable).expect("it has a gradient"), &want, largest)?;
    }
    Ok(())
}

/// What each of the five kinds of function is given below.
fn variants() -> [Plain; 5] {
    let (causal, window) = (Plain { right: Some(0), ..Plain::default() }, Plain { left: Some(9), ..Plain::default() });
    [
        causal.clone(),
        Plain { right: Some(3), ..window.clone() },
        Plain { alibi: true, ..causal },
        Plain { alibi: true, right: Some(0), ..window.clone() },
        Plain { alibi: true, softcap: Some(1.5), ..window },
    ]
}

fn dense_functions(device: Device) -> Result<()> {
    let slopes = Tensor::new(&SLOPES, &device)?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let tensors = qkv(dtype, &device)?;
        let [q, k, v] = &tensors;
        let results = [
            flash_attn(q, k, v, SCALE, true)?,
            flash_attn_windowed(q, k, v, SCALE, Some(9), Some(3))?,
            flash_attn_alibi(q, k, v, &slopes, SCALE, true)?,
            flash_attn_alibi_windowed(q, k, v, &slopes, SCALE, Some(9), Some(0))?,
            flash_attn_alibi_windowed_softcap(q, k, v, Some(&slopes), SCALE, Some(9), None, 1.5)?,
        ];
        for (got, plain) in results.iter().zip(variants()) {
            assert_eq!(got.dtype(), dtype);
            assert_trains(&[got], &[&plain.run(&tensors)?.0], &tensors)?;
        }
        let bare = flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, None, None, 0.0)?;
        assert_close(&bare, &Plain::default().run(&tensors)?.0)?;
    }
    Ok(())
}

fn ragged_functions(device: Device) -> Result<()> {
    let tensors = qkv(DType::BF16, &device)?;
    let [q, k, v] = &tensors.each_ref().map(|tensor| tensor.flatten_to(1).unwrap());
    let (q_ends, kv_ends) = ([0u32, 5, 42], [0u32, 100, 140]);
    let (rows, keys) = (&Tensor::new(&q_ends, &device)?, &Tensor::new(&kv_ends, &device)?);
    let slopes = &Tensor::new(&SLOPES, &device)?;
    let results = [
        flash_attn_varlen(q, k, v, rows, keys, 37, 100, SCALE, true)?,
        flash_attn_varlen_windowed(q, k, v, rows, keys, 37, 100, SCALE, Some(9), Some(3))?,
        flash_attn_varlen_alibi(q, k, v, slopes, rows, keys, 37, 100, SCALE, true)?,
        flash_attn_varlen_alibi_windowed(q, k, v, slopes, rows, keys, 37, 100, SCALE, Some(9), Some(0))?,
        flash_attn_varlen_alibi_windowed_softcap(q, k, v, Some(slopes), rows, keys, 1, 1, SCALE, Some(9), None, 1.5)?,
    ];
    for (got, plain) in results.iter().zip(variants()) {
        for at in 0..2 {
            let part = |tensor: &Tensor, ends: [u32; 3]| {
                tensor.narrow(0, ends[at] as usize, (ends[at + 1] - ends[at]) as usize)?.unsqueeze(0)
            };
            let want = plain.run(&[part(q, q_ends)?, part(k, kv_ends)?, part(v, kv_ends)?])?.0;
            assert_trains(&[&part(got, q_ends)?], &[&want], &tensors)?;
        }
    }
    Ok(())
}

fn masks_lengths_sinks_and_the_lse(device: Device) -> Result<()> {
    let tensors = qkv(DType::F32, &device)?;
    let (table, sinks) = (learnt(3, &[70, 21], DType::F32, &device)?, learnt(4, &[4], DType::BF16, &device)?);
    let bias = table.t()?;
    let padding = draw(5, &[2, 70], DType::F32, &device)?.gt(-1.0)?;
    let lens = Tensor::new(&[70u32, 33], &device)?;
    let in_use = Tensor::arange(0u32, 70, &device)?.broadcast_lt(&lens.unsqueeze(1)?)?;
    let hidden = (exact(&padding)? * exact(&in_use)?)?.log()?.reshape((2, 1, 1, 70))?;
    let plain =
        Plain { bias: Some(exact(&bias)?.broadcast_add(&hidden)?), sinks: Some(sinks.clone()), ..Plain::default() };
    let attention = Attention::new(Options::new().scale(SCALE)).mask(&bias).key_padding(&padding);
    let [q, k, v] = &tensors.clone().map(|tensor| tensor.transpose(1, 2).unwrap());
    let (out, lse) = attention.kv_lens(&lens).sinks(&sinks).forward_with_lse(q, k, v)?;
    let (want, want_lse) = plain.run(&tensors)?;
    let (out, all) = (out.transpose(1, 2)?, [&[table, sinks], &tensors[..]].concat());
    assert_trains(&[&out, &lse], &[&want, &want_lse], &all)?;
    // The LSE doesn't depend on V.
    assert_trains(&[&lse], &[&want_lse], &all[..4])
}

fn offsets_and_strides_are_followed(device: Device) -> Result<()> {
    let q = draw(0, &[2, 64, 4, 21], DType::BF16, &device)?.transpose(1, 3)?;
    let k = draw(1, &[2, 90, 2, 67], DType::BF16, &device)?.narrow(1, 11, 70)?.narrow(3, 1, 64)?;
    let v = draw(2, &[3, 70, 1, 64], DType::BF16, &device)?.narrow(0, 1, 2)?.broadcast_as((2, 70, 2, 64))?;
    assert_close(&flash_attn(&q, &k, &v, SCALE, false)?, &Plain::default().run(&[q, k, v])?.0)
}

fn only_a_bias_is_learnt(device: Device) -> Result<()> {
    let tensors = qkv(DType::F16, &device)?.map(|tensor| tensor.detach());
    let ([q, k, v], bias) = (&tensors, learnt(3, &[4, 1, 70], DType::F16, &device)?);
    let out = Attention::new(Options::new().layout(Layout::Bsnd).scale(SCALE)).mask(&bias).forward(q, k, v)?;
    assert_trains(&[&out], &[&Plain { bias: Some(bias.clone()), ..Plain::default() }.run(&tensors)?.0], &[bias])
}

/// With the identity as V the output is the weights that were kept, and V's gradient is their sum over the queries.
fn dropout_has_one_mask_in_both_passes(device: Device) -> Result<()> {
    let q = Tensor::zeros((1, 1, 64, 64), DType::F32, &device)?;
    let v = Var::from_tensor(&Tensor::eye(64, DType::F32, &device)?.reshape(q.shape())?)?;
    let at_offset = |offset: i64| {
        Attention::new(Options::new().dropout(0.5)).rng(&Tensor::new(&[7, offset], &device)?).forward(&q, &q, &v)
    };
    let (out, values) = (at_offset(0)?, |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>());
    let dropped = values(&out)?.into_iter().filter(|&weight| weight == 0.0).count();
    assert!((1800..2300).contains(&dropped), "{dropped} of 4096");
    assert_ne!(values(&out)?, values(&at_offset(1)?)?);
    let want = exact(&out)?.sum_keepdim(2)?.t()?.broadcast_as(q.shape())?;
    assert_close(out.backward()?.get(&v).expect("it has a gradient"), &want)
}

fn bad_input_is_named(device: Device) -> Result<()> {
    let [q, k, v] = &qkv(DType::F32, &device)?.map(|tensor| tensor.detach());
    let bsnd = || Attention::new(Options::new().layout(Layout::Bsnd));
    let slopes = Var::from_tensor(&Tensor::new(&SLOPES, &device)?)?;
    let cases = [
        (bsnd().forward(q, &k.narrow(3, 0, 32)?, v), "`q` has head dim 64 and `k` has 32"),
        (bsnd().forward(q, k, &v.to_dtype(DType::F64)?), "`v` is f64"),
        (bsnd().forward(&q.unsqueeze(0)?, k, v), "`q`: shape"),
        (bsnd().key_padding(&draw(0, &[2, 70], DType::F32, &device)?).forward(q, k, v), "`key_padding` must be u8"),
        (bsnd().kv_lens(&Tensor::new(&[1i64, 2], &device)?).forward(q, k, v), "`kv_lens` must be u32 or i32"),
        (bsnd().alibi_slopes(&slopes).forward(q, k, v), "`alibi_slopes` needs a gradient"),
    ];
    for (result, expected) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let out = bsnd().alibi_slopes(&slopes).forward(Var::from_tensor(q)?.as_tensor(), k, v)?;
    assert!(out.backward().unwrap_err().to_string().contains("`alibi_slopes` needs a gradient"));
    Ok(())
}
