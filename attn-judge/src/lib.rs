//! The half of the conformance suite that needs no device: a case, its tensors, and what its result must be.
//!
//! Every loop over elements is here, so only this crate needs optimising, and no choice of features rebuilds it.

#![allow(missing_docs, reason = "only attn-conformance uses it")]

pub mod cache;
pub mod case;
pub mod custom;
pub mod data;
pub mod features;
mod gradient_judge;
pub mod host;
pub mod image;
pub mod judge;
mod label;
pub mod layout;
pub mod lists;
pub mod masks;
pub mod oracle;
mod values;
