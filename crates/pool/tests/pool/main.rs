//! Tests of the pool over a fake OS, checked against a reference model.

mod ageing;
mod caches;
mod large;
mod misuse;
mod model;
mod pacing;
mod properties;
