//! The attention! and include_spec! macros of attnsmith.
