//! Routing by the kernel's own tables.
//!
//! | File       | Thread    | Job                                                          |
//! |------------|-----------|--------------------------------------------------------------|
//! | `forward`  | workers   | Checks each packet, looks it up in the `fib`, and rewrites it |
//! | `usual`    | workers   | Does the same quickly, for the packets that need no thought  |
//! | `punt`     | `punt`    | Hands the kernel its own packets and the exceptions          |
//! | `follower` | `routes`  | Reads `netlink` into the `rib`, and looks for a `bypass`     |
//! | `rib`      | `routes`  | Decides by way of `slots` what the `fib`'s tries must hold    |

pub mod bypass;
pub mod fib;
pub mod follower;
pub mod forward;
mod header;
mod host;
#[cfg(test)]
mod kernel_test;
mod netlink;
pub mod punt;
mod ranges;
mod rib;
pub mod running;
pub mod settings;
mod slots;
mod trie;
mod usual;
#[cfg(test)]
mod usual_test;
#[allow(unsafe_code)]
mod zeroed;

/// Has the compiler lay out a branch, and share out registers, as for one that is seldom taken.
#[cold]
#[inline(always)]
fn seldom() {}
