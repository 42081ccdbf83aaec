//! A user's variant, compiled by the build script.

use anyhow::{Error, Result, bail, ensure};
use attn_reference::{Attention, Precision, Query, Rows, Site};
use attnsmith::{DType, Device, ErrorKind, Kernels, Sycl, Tensor, View, f16};

include!(concat!(env!("OUT_DIR"), "/sloped_documents.rs"));

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const LEN: usize = 150;
const DIM: usize = 32;
const GAIN: f32 = 1.5;
const REACH: i32 = 20;

/// Multiples of 1/64 from -2 to 2, which f16 holds exactly.
fn values(seed: usize, heads: usize) -> Vec<f32> {
    (0..heads * LEN * DIM).map(|at| ((at * at * 31 + at * seed) % 257) as f32 / 64.0 - 2.0).collect()
}

fn document(position: i32) -> i32 {
    position / 90
}

pub struct Problem {
    host: [Vec<f32>; 3],
    tensors: [Tensor<Sycl, f16>; 3],
    documents: Tensor<Sycl, i32>,
}

impl Problem {
    pub fn new(device: &Sycl) -> Result<Self> {
        let host = [values(7, HEADS), values(11, KV_HEADS), values(13, KV_HEADS)];
        let [q, k, v] = host.each_ref().map(|values| {
            let halves: Vec<f16> = values.iter().copied().map(f16::from_f32).collect();
            Tensor::from_slice(device, &halves, &[1, values.len() / LEN / DIM, LEN, DIM])
        });
        let documents: Vec<i32> = (0..LEN as i32).map(document).collect();
        Ok(Self { host, tensors: [q?, k?, v?], documents: Tensor::from_slice(device, &documents, &[LEN])? })
    }

    fn inputs(&self) -> sloped_documents::Inputs<'_, Sycl> {
        let [q, k, v] = self.tensors.each_ref().map(Tensor::view);
        sloped_documents::Inputs { q, k, v, gain: GAIN, reach: REACH, document: self.documents.view() }
    }

    pub fn run(&self, device: &Sycl) -> attnsmith::Result<Vec<f16>> {
        sloped_documents::forward(device, &sloped_documents::options(), &self.inputs())?.to_vec()
    }

    pub fn judge(&self, out: &[f16]) -> Result<()> {
        let [q, k, v] = self.host.each_ref().map(|values| Rows::bnsd(values, [1, values.len() / LEN / DIM, LEN, DIM]));
        let score = |at: Site, score: f64| score * f64::from(GAIN) - f64::from(at.q_pos - at.kv_pos).sqrt() * 0.25;
        let visible =
            |at: Site| at.q_pos - at.kv_pos < REACH * (at.head + 1) && document(at.q_pos) == document(at.kv_pos);
        let attention =
            Attention { causal: true, score: Some(&score), visible: Some(&visible), ..Attention::new(q, k, v) };
        let got = |query: Query, channel: usize| out[(query.head * LEN + query.q_idx) * DIM + channel].to_f32();
        attention.expect(attention.queries(), Precision::F16).check_out(got).map(drop).map_err(Error::msg)
    }
}

pub fn matches_the_reference(device: &Sycl) -> Result<()> {
    let kernels = Kernels::builtin().with(sloped_documents::KERNELS);
    let is_embedded = kernels.table().rows().any(|(key, row)| key.variant.custom.is_some() && !row.sycl.is_empty());
    ensure!(is_embedded, "the build script compiled no SYCL kernel");
    let problem = Problem::new(device)?;
    problem.judge(&problem.run(device)?)
}

/// For a CPU that `ATTN_SYCL_GPU` passes off as a GPU. SYCL throws when it meets the real `joint_matrix`.
pub fn fails_without_xmx(device: &Sycl) -> Result<()> {
    let Err(error) = Problem::new(device)?.run(device) else { bail!("an XMX kernel ran on {device:?}") };
    ensure!(error.kind() == ErrorKind::Device && error.to_string().contains("fwd_xmx"), "the error is {error:?}");
    let Err(error) = Tensor::<Sycl, u8>::zeros(device, &[1 << 50]) else { bail!("a petabyte was allocated") };
    ensure!(error.kind() == ErrorKind::Device && error.to_string().contains("allocating"), "the error is {error:?}");
    ensure!(Tensor::from_slice(device, &[7], &[1])?.to_vec()? == [7], "the device is lost after an exception");
    Ok(())
}

/// Reads one row past the keys' end, to show that the sanitizer is watching. It ends the process if it is.
pub fn overrun(device: &Sycl) -> Result<()> {
    let tensor = Tensor::zeros_of(device, DType::Bf16, &[1, 1, 4, 64])?;
    let address = tensor.view().usm_address();
    // SAFETY: it is not, on purpose, and only the sanitizer's check asks for it.
    let longer = unsafe { View::from_raw(address, DType::Bf16, &[1, 1, 5, 64], &[0, 0, 64, 1])? };
    let inputs = attnsmith::Inputs::new(tensor.view(), longer, longer);
    let plan = Kernels::builtin().plan(device, &attnsmith::Options::new().causal(true), &inputs)?;
    attnsmith::__private::runtime::signature::forward::<_, attnsmith::bf16>(&plan, device, &inputs)?;
    Ok(device.synchronize()?)
}
