//! What the back ends share that compile and load kernels at run time.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Result;

/// Values that are slow to make. Threads that want the same one wait for its maker, and others don't wait at all.
pub struct OncePerKey<K, V>(Mutex<HashMap<K, Slot<V>>>);

type Slot<V> = Arc<Mutex<Option<V>>>;

impl<K, V> Default for OncePerKey<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> OncePerKey<K, V> {
    /// A failure is not kept, so the next call tries again.
    pub fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let slot = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(value) => Ok(value.clone()),
            None => Ok(slot.insert(make()?).clone()),
        }
    }
}

/// Whether `ATTN_NO_COMPILE` is on.
pub fn is_compiling_forbidden() -> bool {
    std::env::var_os("ATTN_NO_COMPILE").is_some_and(|value| !value.is_empty() && value != "0")
}
