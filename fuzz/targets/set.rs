//! A set of prefixes, as a blocklist feed publishes it.
#![no_main]

use std::net::IpAddr;

use ringport_engine::PrefixSet;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<PrefixSet>() {
        // An entry starts with an address that it holds.
        Ok(set) => {
            let starts = text.split(['\n', '\r']).filter_map(|line| line.split(['/', '-']).next());
            for address in starts.filter_map(|start| start.parse::<IpAddr>().ok()) {
                assert!(set.contains(address), "{address}");
            }
        }
        Err(error) => {
            let message = error.to_string();
            assert!(message.contains("line ") && message.len() < 1000, "{message}");
            assert!(!message.contains(char::is_control), "{message:?}");
        }
    }
});
