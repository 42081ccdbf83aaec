//! Unpadding and padding, with the device's own copies.

use anyhow::{Result, ensure};
use attnsmith::{Device, Packing, Tensor};

use super::Check;
use crate::{Rig, Target};

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![Check::new("packing::round_trip", round_trip)]
}

fn round_trip<D: Device>(rig: &Rig<D>) -> Result<()> {
    let packing = Packing::from_mask(&[false, true, true, true, false, true], [2, 3])?;
    rig.targets.iter().try_for_each(|Target { device, .. }| {
        let bnsd = Tensor::from_slice(device, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], &[2, 2, 3, 1])?;
        let packed = packing.unpad(device, bnsd.view().transpose(1, 2)?)?;
        let (packed, padded) = (packed.to_vec()?, packing.pad(device, packed.view())?.to_vec()?);
        ensure!(packed == [2, 5, 3, 6, 7, 10, 9, 12], "unpad gave {packed:?}");
        ensure!(padded == [0, 0, 2, 5, 3, 6, 7, 10, 0, 0, 9, 12], "pad gave {padded:?}");
        Ok(())
    })
}
