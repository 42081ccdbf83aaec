//! One NPU, which stays open until the process ends: ACL can't be started twice, and other libraries may share it.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use attn_npu::Cann;
use attn_npu::acl::{ACL_DEV_ATTR_CUBE_CORE_NUM, ACL_ERROR_REPEAT_INITIALIZE, ACL_RT_THREAD_LEVEL, Acl};

use super::loader::Modules;
use crate::device::{Owner, OwnerMut, Uses};
use crate::error::{ensure, fail};
use crate::{Error, ErrorKind, Result};

static OPEN: Mutex<Vec<&'static Card>> = Mutex::new(Vec::new());

pub struct Card {
    pub(super) cann: Cann,
    pub(super) acl: Acl,
    pub(super) ordinal: usize,
    pub(super) chip: String,
    /// Each has two vector cores beside it.
    pub(super) cube_cores: usize,
    pub(super) stream: usize,
    pub(super) modules: Modules,
    /// A kernel's fault that came to light where it couldn't be returned.
    deferred: Mutex<Option<Error>>,
}

impl Card {
    pub(super) fn open(cann: Cann, ordinal: usize) -> Result<&'static Self> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = open.iter().find(|card| card.cann == cann && card.ordinal == ordinal) {
            return Ok(card);
        }
        let card = Self::new(cann, ordinal).map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))?;
        let card = Box::leak(Box::new(card));
        open.push(card);
        Ok(card)
    }

    fn new(cann: Cann, ordinal: usize) -> Result<Self> {
        ensure!(i32::try_from(ordinal).is_ok(), "there is no NPU {ordinal}");
        let acl = Acl::load(&cann).map_err(|message| Error::new(ErrorKind::Unavailable, message))?;
        let (chip, modules, deferred) = Default::default();
        let card = Self { cann, acl, ordinal, chip, cube_cores: 0, stream: 0, modules, deferred };
        let (mut cores, mut stream) = (0, null_mut());
        // SAFETY: a null path asks for the default settings.
        let started = unsafe { (card.acl.aclInit)(null()) };
        card.check(if started == ACL_ERROR_REPEAT_INITIALIZE { 0 } else { started }, "starting")?;
        card.enter(Uses::default())?;
        let chip = card.acl.chip();
        // Without a digit, this is the name of a chip of the generation before.
        if !chip
            .split_once("Ascend910B")
            .is_some_and(|(_, model)| model.starts_with(|first: char| first.is_ascii_digit()))
        {
            fail!(Unavailable, "NPU {ordinal} is `{chip}`, but the kernels are for the Atlas A2: Ascend910B1 to B4");
        }
        // SAFETY: each call writes one value of the type that it is given a place for.
        unsafe {
            card.check(
                (card.acl.aclrtGetDeviceInfo)(ordinal as u32, ACL_DEV_ATTR_CUBE_CORE_NUM, &mut cores),
                "counting cores",
            )?;
            card.check((card.acl.aclrtCreateStream)(&mut stream), "making a stream")?;
        }
        ensure!(cores > 0, "NPU {ordinal} has no cube core");
        Ok(Self { chip, cube_cores: cores as usize, stream: stream.expose_provenance(), ..card })
    }

    /// Makes this the thread's device, and refuses the memory of another.
    pub(super) fn enter(&self, uses: Uses<'_>) -> Result<()> {
        let reads =
            uses.reads.into_iter().filter_map(|owner| if let Owner::Npu(card) = owner { Some(card) } else { None });
        let writes =
            uses.writes.into_iter().filter_map(|owner| if let OwnerMut::Npu(card) = owner { Some(card) } else { None });
        reads.chain(writes).try_for_each(|home| self.require_own(home, "a tensor"))?;
        // SAFETY: the call takes only a number.
        self.check(unsafe { (self.acl.aclrtSetDevice)(self.ordinal as i32) }, "selecting the device")
    }

    pub(super) fn require_own(&self, home: &Self, what: &str) -> Result<()> {
        let [theirs, ours] = [home, self].map(|card| (card.ordinal, &card.chip));
        ensure!(std::ptr::eq(home, self), "{what} belongs to the NPU {theirs:?}, but the call is for {ours:?}");
        Ok(())
    }

    /// Turns ACL's errors into ours.
    pub(super) fn check(&self, code: c_int, what: &str) -> Result<()> {
        if code != 0 {
            fail!(Device, "NPU {} failed while {what}: {} (ACL error {code})", self.ordinal, self.acl.recent_error());
        }
        Ok(())
    }

    /// A launch returns nothing, and leaves its error with the thread.
    pub(super) fn launch(&self, launch: impl FnOnce()) -> Result<()> {
        // SAFETY: the call takes only a number.
        let take_error = || unsafe { (self.acl.aclrtGetLastError)(ACL_RT_THREAD_LEVEL) };
        // An earlier call has already returned this one.
        take_error();
        launch();
        self.check(take_error(), "launching a kernel")
    }

    /// Keeps an error for the next wait to return.
    pub(super) fn defer(&self, error: Error) {
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }

    pub(super) fn take_deferred(&self) -> Result<()> {
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}
