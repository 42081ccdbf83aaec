use std::convert::Infallible;

/// What a spec says of a built-in feature whose value, if it has one, is a `T`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting<T = Infallible> {
    /// Never there.
    Off,
    /// With the caller's value.
    On,
    /// The caller chooses, so there is a kernel with it and one without.
    Either,
    /// With this value.
    Fixed(T),
}

impl<T> Setting<T> {
    /// Whether the feature is on, for each kernel.
    pub fn states(&self) -> &'static [bool] {
        match self {
            Self::Off => &[false],
            Self::On | Self::Fixed(_) => &[true],
            Self::Either => &[false, true],
        }
    }
}
