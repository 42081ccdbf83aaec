//! Names as people type them.

/// A name that is none of the known ones.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

/// Finds `given` among `known`, ignoring case and taking `-` for `_`. `what` names the thing in the error.
pub fn parse_name<T: Copy>(what: &str, given: &str, known: &[(&str, T)]) -> Result<T, UnknownName> {
    let typed = given.trim().replace('-', "_");
    if let Some((_, value)) = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(&typed)) {
        return Ok(*value);
    }
    let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
    Err(UnknownName(format!("unknown {what} `{given}`; {}", did_you_mean(given, &names))))
}

/// The second half of an "unknown name" message: the closest of `known`, or all of them if none is close.
pub fn did_you_mean(given: &str, known: &[&str]) -> String {
    // Bounded, since the distance is quadratic and the name comes from a file.
    let given: String = given.chars().take(64).flat_map(char::to_lowercase).collect();
    let distances = known.iter().map(|name| (strsim::osa_distance(&given, &name.to_lowercase()), name));
    match distances.min_by_key(|(distance, _)| *distance) {
        Some((distance, name)) if distance <= (name.len() / 3).max(1) => format!("did you mean `{name}`?"),
        Some(_) => format!("use one of {}", known.join(", ")),
        None => "there are none".to_owned(),
    }
}

/// Gives a field-less enum `name`, `Display` and `FromStr` from one list. Names after `|` are aliases.
macro_rules! named {
    ($type:ident, $what:literal, { $($case:ident => $name:literal $(| $alias:literal)*),+ $(,)? }) => {
        impl $type {
            /// The name used in specs and messages.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$case => $name),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::UnknownName;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::parse_name($what, text, &[$(($name, Self::$case) $(, ($alias, Self::$case))*),+])
            }
        }
    };
}
pub(crate) use named;

#[cfg(test)]
mod tests {
    use crate::{DType, Layout};

    #[test]
    fn case_and_aliases_are_accepted() {
        assert_eq!("bsnd".parse(), Ok(Layout::Bsnd));
        assert_eq!("BFloat16".parse(), Ok(DType::Bf16));
    }

    #[test]
    fn an_unknown_name_gets_the_closest_or_the_list() {
        let message = |text: &str| text.parse::<Layout>().unwrap_err().to_string();
        assert_eq!(message("TDN"), "unknown layout `TDN`; did you mean `TND`?");
        assert_eq!(message("rows"), "unknown layout `rows`; use one of BNSD, BSND, TND");
    }
}
