//! Ascend C kernels for the Atlas A2.

mod buffers;
#[cfg(feature = "npu")]
mod embed;
mod expr;
mod source;
mod tiling;
mod variant;
mod vector;

use attn_spec::Key;
use attn_spec::npu::{self, Launch};
#[cfg(feature = "npu")]
pub(crate) use embed::embed;
use tiling::Tiling;
use variant::Functions;

/// A generated module: a few kernels that belong together, with their launchers.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// For people, for file names and as its namespace.
    pub name: String,
    /// How to launch it.
    pub launch: Launch,
    /// The parts of the source in order, each with the name of its template.
    pub fragments: Vec<(&'static str, String)>,
}

impl Kernel {
    /// The forward or the backward pass for `key`, or why there is none.
    pub fn new(key: &Key) -> Result<Self, String> {
        npu::obstacle(key).map_or(Ok(()), Err)?;
        let key = &rounded(key);
        let functions = Functions::new(key);
        let tiling = Tiling::choose(key, &functions).ok_or("no tiling of these dims and expressions fits its cores")?;
        let (pass, launch) = (if key.backward { "bwd" } else { "fwd" }, tiling.launch());
        let name = format!("{pass}_a2_{}_{}x{}", key.words().join("_"), launch.rows, launch.keys);
        Ok(Self { fragments: source::attention(&name, &tiling), name, launch })
    }

    /// The steps around attention.
    pub fn steps() -> Self {
        Self { name: npu::STEPS.to_owned(), launch: Launch::default(), fragments: source::steps() }
    }

    /// One self-contained `.asc` file.
    pub fn source(&self) -> String {
        self.fragments.iter().map(|(_, text)| text.as_str()).collect()
    }
}

/// The key whose kernels serve `key`. Loops follow the call's own dims, so spare channels cost only room.
pub fn rounded(key: &Key) -> Key {
    let [qk_dim, v_dim] = [key.qk_dim, key.v_dim].map(|dim| dim.next_multiple_of(64));
    Key { qk_dim, v_dim, ..key.clone() }
}
