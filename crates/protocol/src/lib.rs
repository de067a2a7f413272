//! The interface between the injected library and its launchers: the [`preload`] list and
//! [`settings`] go in, a [`record`] and a [`profile`] come out. Nothing here allocates.

#![no_std]

pub mod fat_header;
pub mod minima;
pub mod modules;
pub mod preload;
pub mod profile;
pub mod record;
pub mod settings;
