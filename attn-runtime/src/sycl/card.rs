//! A queue, and what its device allows.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use attn_spec::sycl::{Family, Gpu, Limits};
use attn_sycl::{Description, Driver, Kernel, Queue};

use super::During;
use crate::error::{ensure, fail};
use crate::{Error, ErrorKind, Result};

pub struct Card {
    pub driver: &'static dyn Driver,
    pub queue: Box<dyn Queue>,
    pub about: Description,
    pub name: String,
    pub limits: Limits,
    /// The kernels that the driver has compiled for this device, by symbol.
    pub ready: Mutex<HashMap<String, Kernel>>,
    /// See `Sycl::precompile_for`.
    #[cfg(feature = "jit")]
    pub deferred: Option<Mutex<std::collections::HashSet<(attn_spec::Key, Family)>>>,
}

fn driver() -> Result<&'static dyn Driver> {
    attn_sycl::driver().map_err(|reason| Error::new(ErrorKind::Unavailable, reason))
}

impl Card {
    /// One queue for each device orders all that safe code can enqueue, and so no buffer needs events.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<usize, Arc<Card>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = open.get(&ordinal) {
            return Ok(card.clone());
        }
        let driver = driver()?;
        let count = driver.device_count().during("listing the devices")?;
        if ordinal >= count as usize {
            fail!(
                Unavailable,
                "there is no SYCL device {ordinal}: the runtime finds {count}. An Intel GPU needs Intel's compute \
                 runtime with Level Zero; `sycl-ls` lists what is found"
            );
        }
        let queue = driver.open(ordinal as u32).during("opening a queue")?;
        let card = Arc::new(Self::new(driver, queue, &format!("sycl:{ordinal}"))?);
        Ok(open.entry(ordinal).or_insert(card).clone())
    }

    /// # Safety
    /// As for `Sycl::from_raw_queue`.
    pub unsafe fn share(queue: usize) -> Result<Self> {
        ensure!(queue != 0, "the queue's address is null; pass that of a `sycl::queue`");
        let driver = driver()?;
        // SAFETY: these are this function's own conditions.
        Self::new(driver, unsafe { driver.share(queue) }.during("sharing a queue")?, "sycl")
    }

    fn new(driver: &'static dyn Driver, queue: Box<dyn Queue>, label: &str) -> Result<Self> {
        let about = queue.describe().during("asking about the device")?;
        ensure!(about.is_in_order, "the queue is out of order; make it with `sycl::property::queue::in_order`");
        if !about.is_capable {
            fail!(Unsupported, "{} lacks f16 or sub-groups of 16, which the SYCL kernels need", about.name);
        }
        let matrix = Family::ALL.into_iter().find(|it| it.is_matrix() && it.lanes() == about.matrix_lanes);
        let plain = if about.has_8_lanes { Family::SubGroup8 } else { Family::SubGroup16 };
        let mut limits = Limits { matrix, plain, local_bytes: about.local_bytes, threads: about.threads };
        let mut name = format!("{label} ({})", about.name);
        if let Some(family) = std::env::var("ATTN_SYCL_GPU").ok().filter(|family| !family.is_empty()) {
            let unknown = |error| Error::new(ErrorKind::Invalid, format!("ATTN_SYCL_GPU: {error}"));
            let gpu = Gpu::named(&family).map_err(unknown)?;
            (limits, name) = (gpu.limits, format!("{name} as {}", gpu.name));
        }
        Ok(Self {
            driver,
            queue,
            about,
            name,
            limits,
            ready: Mutex::default(),
            #[cfg(feature = "jit")]
            deferred: None,
        })
    }
}
