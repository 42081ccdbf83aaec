use attnsmith::{Cpu, Packing, View};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{assert_invalid, zeros};

#[test]
fn lengths_mean_padding_on_the_right() {
    let (cpu, packing) = (Cpu::new(), Packing::from_lens(&[2, 0, 3], 3).unwrap());
    assert_eq!((packing.offsets(), packing.tokens()), (&[0, 2, 2, 5][..], 5));
    let packed = packing.unpad(&cpu, View::new(&[1, 2, 3, 4, 5, 6, 7, 8, 9], &[3, 3, 1, 1]).unwrap()).unwrap();
    assert_eq!((packed.shape(), packed.to_vec().unwrap()), (&[5, 1, 1][..], vec![1, 2, 7, 8, 9]));
    assert_eq!(packing.pad(&cpu, packed.view()).unwrap().to_vec().unwrap(), [1, 2, 0, 0, 0, 0, 7, 8, 9]);
}

#[test]
fn sizes_must_agree() {
    assert_invalid(Packing::from_lens(&[2, 4], 3), &["lens[1] is 4"]);
    assert_invalid(Packing::from_lens(&[1, usize::MAX], usize::MAX), &["real tokens"]);
    assert_invalid(Packing::from_mask(&[true; 5], [2, 3]), &["5 elements", "[2, 3]"]);
    let packing = Packing::from_lens(&[2, 1], 3).unwrap();
    assert_invalid(packing.unpad(&Cpu::new(), zeros::<f32>(&[2, 4, 3, 8]).view()), &["[2, 3, heads, dim]"]);
    assert_invalid(packing.pad(&Cpu::new(), zeros::<f32>(&[4, 1, 8]).view()), &["[3, heads, dim]"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn real_tokens_survive_a_round_trip_from_either_layout(
        [batch, len, heads, dim] in [0..4usize, 0..6, 0..3, 0..3],
        mask in vec(any::<bool>(), 15),
        is_bnsd: bool,
    ) {
        let (cpu, mask, width) = (Cpu::new(), &mask[..batch * len], heads * dim);
        let data: Vec<i32> = (1..).take(batch * len * width).collect();
        let stored = View::new(&data, &if is_bnsd { [batch, heads, len, dim] } else { [batch, len, heads, dim] }).unwrap();
        let padded = if is_bnsd { stored.transpose(1, 2).unwrap() } else { stored };
        let strides = padded.strides();
        let element = |token: usize, at: usize| data[token / len * strides[0] + token % len * strides[1] + at / dim * strides[2] + at % dim];
        let row = |token: usize| (0..width).map(move |at| if mask[token] { element(token, at) } else { 0 });

        let packing = Packing::from_mask(mask, [batch, len]).unwrap();
        let offsets = (0..=batch).map(|end| mask[..end * len].iter().filter(|&&real| real).count() as i32);
        prop_assert_eq!(packing.offsets(), offsets.collect::<Vec<_>>());
        let packed = packing.unpad(&cpu, padded).unwrap();
        let real = (0..mask.len()).filter(|&token| mask[token]);
        prop_assert_eq!(packed.to_vec().unwrap(), real.flat_map(row).collect::<Vec<_>>());
        let restored = packing.pad(&cpu, packed.view()).unwrap();
        prop_assert_eq!(restored.to_vec().unwrap(), (0..mask.len()).flat_map(row).collect::<Vec<_>>());
    }
}
