//! What the tests and the benchmark share.
#![allow(missing_docs, reason = "it is not published")]

pub mod built;
pub mod flows;
pub mod frameworks;
pub mod kernel;
pub mod lab;
#[allow(unsafe_code)]
pub mod netns;
pub mod pair;
pub mod pcap;
pub mod router;
pub mod tunnels;
pub mod verbs;
