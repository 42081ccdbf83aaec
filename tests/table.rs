//! The built-in key table against `specs/`, and what a miss says.

use std::collections::{HashMap, HashSet};

use attn_codegen::Spec;
use attnsmith::__private::runtime::table::{Absent, Table};
use attnsmith::__private::spec::{Features, Key, Variant};
use attnsmith::{DType, ErrorKind, KernelSet, Kernels};

attnsmith::attention! { name: small, dtype: [f16, bf16], head_dim: [64, 128], causal: [false, true] }

fn key(dtype: DType, dim: usize, features: Features) -> Key {
    Key::new(dtype, dim, dim, Variant { features, custom: None })
}

fn causal() -> Features {
    Features { causal: true, ..Features::default() }
}

fn table() -> Table {
    static ABSENT: [Absent; 2] = [
        Absent { specs: &["widest"], key: || key(DType::Bf16, 512, causal()), feature: "hdim512" },
        Absent { specs: &["wide"], key: || key(DType::Bf16, 256, causal()), feature: "hdim256" },
    ];
    Table::new(attnsmith::__private::CPU_LOOPS).with(KernelSet { absent: &ABSENT, ..small::KERNELS })
}

#[test]
fn each_key_of_the_shipped_specs_is_a_row_exactly_when_its_feature_is_on() {
    macro_rules! states {
        ($($name:literal)*) => { HashMap::from([$(($name, cfg!(feature = $name))),*]) };
    }
    let is_on =
        states!("hdim64" "hdim96" "hdim128" "hdim192" "hdim256" "hdim512" "hdim1024" "backward" "quant" "mla" "sparse");
    let (kernels, mut keys) = (Kernels::builtin(), HashSet::new());
    for file in std::fs::read_dir("specs").unwrap() {
        let spec = Spec::read(&file.unwrap().path()).unwrap();
        for key in spec.keys() {
            let needed = [
                Some(if key.storage.latent { "mla".to_owned() } else { format!("hdim{}", key.qk_dim) }),
                (key.backward || key.variant.features.dropout).then(|| "backward".into()),
                key.quant.map(|_| "quant".into()),
                key.storage.sparse.then(|| "sparse".into()),
            ];
            let missing = needed.into_iter().flatten().find(|feature| !is_on[&**feature]);
            let specs = if missing.is_none() {
                kernels.table().rows().find(|(known, _)| **known == key).unwrap().1.specs
            } else {
                let (_, absent) = kernels.table().absent().find(|(known, _)| *known == key).unwrap();
                assert_eq!(Some(absent.feature), missing.as_deref());
                absent.specs
            };
            assert!(specs.contains(&spec.name()), "{key}: {specs:?}");
            keys.insert(key);
        }
    }
    assert_eq!(kernels.table().rows().count() + kernels.table().absent().count(), keys.len());
}

#[test]
fn cuda_kernels_are_embedded_exactly_with_the_feature() {
    for (key, row) in Kernels::builtin().with(small::KERNELS).table().rows().chain(table().rows()) {
        assert_eq!(!row.cuda.is_empty(), cfg!(feature = "cuda"), "{key}");
    }
}

#[test]
#[cfg(feature = "cuda")]
fn the_embedded_kernels_are_those_that_jit_generates() {
    for (key, row) in table().rows() {
        let embedded = row.cuda.iter().map(|kernel| (kernel.name.to_owned(), kernel.launch, kernel.source.concat()));
        let generated = attn_codegen::cuda::kernels(key).into_iter().map(|k| (k.name, k.launch, k.source));
        assert!(embedded.eq(generated), "{key}");
    }
}

#[test]
fn a_call_finds_the_narrowest_row_that_covers_it() {
    let found = |dim| table().find(&key(DType::F16, dim, causal())).map(|(key, _)| key.qk_dim);
    assert_eq!([1, 64, 65, 128, 129].map(found), [Some(64), Some(64), Some(128), Some(128), None]);
}

#[test]
fn a_miss_names_the_nearest_key_and_the_feature() {
    let error = table().miss(&key(DType::Bf16, 160, causal()));
    assert_eq!(error.kind(), ErrorKind::NoKernel);
    assert_eq!(
        error.to_string(),
        "no kernel for `bf16 d160 causal`; the nearest is `bf16 d128 causal`, from the spec small. \
         Enable attnsmith's feature `hdim256`, or let the feature `jit` generate it"
    );
}

#[test]
fn the_lines_that_a_miss_names_supply_the_key() {
    let masks = [None, Some(DType::Bool), Some(DType::F32), Some(DType::Bf16)];
    for (bits, mask) in (0..256).flat_map(|bits| masks.map(|mask| (bits, mask))) {
        let [causal, window_left, window_right, softcap, alibi, sinks, key_padding, true_hides] =
            std::array::from_fn(|bit| bits >> bit & 1 == 1);
        let features = Features {
            causal,
            window_left,
            window_right,
            softcap,
            alibi,
            sinks,
            key_padding,
            mask,
            true_hides,
            ..Features::default()
        };
        // No call has these keys.
        if (causal && window_right) || (true_hides && !key_padding && mask != Some(DType::Bool)) {
            continue;
        }
        let missing = Key { v_dim: 48, ..key(DType::F32, 80, features) };
        let message = table().miss(&missing).to_string();
        let lines: Vec<&str> = message.split('`').filter(|part| part.contains(" = ")).collect();
        let spec = Spec::parse("miss", &format!("version = 1\nname = 'mine'\n{}", lines.join("\n"))).unwrap();
        assert_eq!(spec.keys(), [missing]);
    }
}
