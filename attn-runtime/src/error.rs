/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input breaks a rule.
    Invalid,
    /// The input is valid, but this device or implementation can't serve it.
    Unsupported,
    /// The key table has no kernel for the call.
    NoKernel,
    /// A device, a driver or a compiler is missing.
    Unavailable,
    /// The device or its compiler failed.
    Device,
}

/// A failure. Its message names the input, the rule and the fix.
///
/// ```
/// use attnsmith::{Cpu, ErrorKind, Inputs, Kernels, Options, View};
///
/// let (q, kv) = (View::new(&[0f32; 3], &[1, 3, 1, 1])?, View::new(&[0f32; 2], &[1, 2, 1, 1])?);
/// let three_heads_on_two = Kernels::builtin().plan(&Cpu::new(), &Options::new(), &Inputs::new(q, kv, kv));
/// assert_eq!(three_heads_on_two.unwrap_err().kind(), ErrorKind::Invalid);
/// # Ok::<(), attnsmith::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Returns an error of the given kind, with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}

/// Returns an `Invalid` error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::fail!(Invalid, $($message)+);
        }
    };
}

pub(crate) use {ensure, fail};
