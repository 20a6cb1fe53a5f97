//! The C interface and the examples, used as their users would.

mod header;
