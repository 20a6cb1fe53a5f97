//! Tests of the model itself, with a client of their own and with programs that others wrote.

#[macro_use]
mod client;

mod events;
mod faults;
mod harness;
mod launcher;
mod outside;
mod receive;
mod rig;
mod send;
mod steering;
mod testpmd;
mod violations;
mod wires;
