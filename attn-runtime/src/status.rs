//! What a status word means.

use attn_spec::status::ALL;

use crate::Result;
use crate::error::ensure;

/// Turns a status word that was copied back from the device into an error that names each fault, unless it is 0.
///
/// See [`Outputs::status`](crate::Outputs::status).
pub fn check_status(word: i32) -> Result<()> {
    let faults: Vec<&str> = ALL.iter().filter(|(bit, ..)| word & bit != 0).map(|(.., meaning)| *meaning).collect();
    let known = ALL.iter().fold(0, |known, (bit, ..)| known | bit);
    ensure!(
        word & !known == 0,
        "the status word is {word:#x}, which no kernel writes; set it to 0 before its first use"
    );
    ensure!(
        word == 0,
        "the device reports that {}; `check_indices` or `run_checked` names the element",
        faults.join(", and that ")
    );
    Ok(())
}
