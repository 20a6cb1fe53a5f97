//! What the control thread does with an [`Engine`](crate::Engine), one job to a file.
//!
//! That thread is the caller's, and has other work. So it leaves whatever can take long to a `Task`,
//! and waits for a worker only within a bound.

pub mod inspect;
mod links;
mod pairing;
mod reconnect;
mod routing;
mod rules;
pub mod start;
mod stop;
mod supervise;
mod switching;
