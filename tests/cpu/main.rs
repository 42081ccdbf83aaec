//! The tiled CPU kernel, on each instruction set that this machine has.

mod edges;
mod expressions;
mod harness;
mod masks;
mod numerics;
mod resources;
