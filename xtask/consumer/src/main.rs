//! A user's program: one variant by each of the three routes, under strict lints.

#![forbid(unsafe_code)]
#![deny(warnings, missing_docs)]

use std::collections::BTreeSet;

use attnsmith::{Cpu, Kernels, View};

mod built {
    include!(concat!(env!("OUT_DIR"), "/recent.rs"));
}

mod included {
    attnsmith::include_spec!("recent.toml");
}

attnsmith::attention! {
    name: recent,
    dtype: f32,
    head_dim: 1,
    causal: true,
    params: { keys: i32 },
    mask: q_pos - kv_pos < keys,
}

fn main() -> attnsmith::Result<()> {
    let (zeros, v) = (View::new(&[0.0; 4], &[1, 1, 4, 1])?, View::new(&[1.0, 3.0, 5.0, 9.0], &[1, 1, 4, 1])?);
    let mut has_cuda = BTreeSet::new();
    macro_rules! check {
        ($module:path) => {{
            use $module as variant;
            let inputs = variant::Inputs { q: zeros, k: zeros, v, keys: 2 };
            assert_eq!(variant::forward(&Cpu::new(), &variant::options(), &inputs)?.to_vec()?, [1.0, 2.0, 4.0, 7.0]);
            has_cuda
                .extend(Kernels::builtin().with(variant::KERNELS).table().rows().map(|(_, row)| !row.cuda.is_empty()));
        }};
    }
    check!(built::recent);
    check!(included::recent);
    check!(recent);
    let dims: BTreeSet<usize> = Kernels::builtin().table().rows().map(|(key, _)| key.qk_dim).collect();
    println!("head dims {dims:?}, CUDA kernels {has_cuda:?}");
    Ok(())
}
