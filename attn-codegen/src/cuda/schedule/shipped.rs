//! The tables that come with attnsmith.

use attn_spec::cuda::SHARED_SM90;
use attn_spec::{DType, Features, Key, Storage, Variant};

use super::knobs::FAMILIES;
use super::{Schedule, Slot, Space, TuningTable};

const TABLES: [&str; 1] = [include_str!("h100.toml")];

/// The one for a GPU, if there is one.
pub fn shipped(gpu: &str) -> Option<TuningTable> {
    TABLES.into_iter().filter_map(|text| TuningTable::parse(text).ok()).find(|table| table.gpu == gpu)
}

/// What their entries stand for, in both types and without repeats, so that checks can compile and run it.
pub fn shipped_schedules() -> Result<Vec<(Space, Schedule)>, String> {
    let mut found: Vec<(Space, Schedule)> = Vec::new();
    for text in TABLES {
        for (slot, entry) in TuningTable::parse(text).map_err(|error| error.to_string())?.entries {
            let family = FAMILIES.iter().find(|(_, name, _)| *name == slot.family).filter(|_| slot.is_known());
            for dtype in [DType::Bf16, DType::F16] {
                let (key, (family, ..)) = key_of(&slot, dtype).zip(family).ok_or(format!("{slot} is unknown"))?;
                let space = Space::new(&key, *family, SHARED_SM90).map_err(|reason| format!("{slot}: {reason}"))?;
                let schedule = space.resolve(&entry.settings).map_err(|reason| format!("{slot}: {reason}"))?;
                if !found.iter().any(|(its, known)| its.key == key && *known == schedule) {
                    found.push((space, schedule));
                }
            }
        }
    }
    Ok(found)
}

/// It knows the words that these tables have.
fn key_of(slot: &Slot, dtype: DType) -> Option<Key> {
    let words: Vec<&str> = slot.key.split(' ').collect();
    let (dims, has) = (words[0].strip_prefix('d')?, |word| words.contains(&word));
    let (qk_dim, v_dim) = dims.split_once('v').unwrap_or((dims, dims));
    let (causal, window_left, key_padding) = (has("causal"), has("window_left"), has("key_padding"));
    let variant =
        Variant { features: Features { causal, window_left, key_padding, ..Features::default() }, custom: None };
    let fp8 = words.iter().find_map(|word| word.strip_prefix("kv_")?.parse().ok());
    let storage = Storage { paged: has("paged"), fp8, ..Storage::default() };
    let key = Key { storage, ..Key::new(dtype, qk_dim.parse().ok()?, v_dim.parse().ok()?, variant) };
    (Slot::words(&key) == slot.key).then_some(key)
}
