//! The requests, and their parser.

use std::net::IpAddr;
use std::time::Duration;

use ringport::Rule;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::failure::{Failure, Result};

/// Room for the longest rule, even if every character of it is escaped.
pub const LONGEST_REQUEST: usize = 64 << 10;
const MOST_PACKETS: usize = 10_000;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Which frames a capture takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Frames {
    Received,
    Sent,
    Dropped,
    All,
}

/// A look at the next packets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub port: Option<String>,
    pub packets: usize,
    pub wait: Duration,
    /// These two are for a capture.
    #[serde(default)]
    pub frames: Vec<Frames>,
    pub filter: Option<String>,
}

/// Where `port` is `None`, a request is for every port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Status,
    Reload,
    ReloadSets,
    Clear,
    LookUp(IpAddr),
    ListRules {
        port: Option<String>,
    },
    AddRule {
        port: Option<String>,
        #[serde(serialize_with = "write_rule", deserialize_with = "read_rule")]
        rule: Rule,
        position: Option<usize>,
    },
    RemoveRule {
        port: Option<String>,
        #[serde(serialize_with = "write_rule", deserialize_with = "read_rule")]
        rule: Rule,
    },
    Dump {
        port: Option<String>,
        queue: Option<usize>,
    },
    Trace(Probe),
    Capture(Probe),
}

fn write_rule<S: Serializer>(rule: &Rule, out: S) -> std::result::Result<S::Ok, S::Error> {
    out.collect_str(rule)
}

fn read_rule<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Rule, D::Error> {
    String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
}

impl Request {
    pub fn parse(line: &[u8]) -> Result<Self> {
        if line.len() > LONGEST_REQUEST {
            let remedy = format!("keep it within {LONGEST_REQUEST} bytes");
            return Err(Failure::usage("the request is too long", remedy));
        }
        let request: Self = serde_json::from_slice(line).map_err(|error| {
            let error: String = error.to_string().chars().take(400).collect();
            let remedy = "use the ringport ctl of the forwarder's version";
            Failure::usage(format!("the request is not understood: {error}"), remedy)
        })?;
        match request.probe() {
            Some(probe) if !(1..=MOST_PACKETS).contains(&probe.packets) => Err(Failure::usage(
                format!("--count cannot be {}", probe.packets),
                format!("choose from 1 to {MOST_PACKETS}"),
            )),
            _ if request.wait() > LONGEST_WAIT => {
                Err(Failure::usage("--wait is too long", "choose up to 1h"))
            }
            _ => Ok(request),
        }
    }

    fn probe(&self) -> Option<&Probe> {
        match self {
            Self::Trace(probe) | Self::Capture(probe) => Some(probe),
            _ => None,
        }
    }

    /// How long the answer may wait for packets.
    pub fn wait(&self) -> Duration {
        self.probe().map_or(Duration::ZERO, |probe| probe.wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<Request> {
        let port = Some("entrée \"1\"".to_owned());
        let rule: Rule = "vlan 7 and (udp dst port 53 or ip6) => rss 0-3 mark 9".parse().unwrap();
        let (wait, frames, filter) =
            (Duration::from_secs(3599), vec![Frames::Sent], Some("udp".into()));
        let probe = Probe { port: port.clone(), packets: 9999, wait, frames, filter };
        vec![
            Request::Status,
            Request::Reload,
            Request::ListRules { port: None },
            Request::AddRule { port: port.clone(), rule: rule.clone(), position: Some(2) },
            Request::LookUp([198, 18, 0, 1].into()),
            Request::RemoveRule { port: None, rule },
            Request::Dump { port, queue: Some(3) },
            Request::Trace(probe.clone()),
            Request::Capture(probe),
        ]
    }

    #[test]
    fn mangled_requests_are_refused_briefly_or_stay_within_bounds() {
        let lines: Vec<_> = samples().iter().map(|r| serde_json::to_vec(r).unwrap()).collect();
        for (line, request) in lines.iter().zip(samples()) {
            assert_eq!(Request::parse(line).unwrap(), request);
        }
        let mut state = 0x5eed_u64;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let words = ["9", "18446744073709551615", "-", "null", "\\u0000", "\\ud800", "(", "[", "é"];
        let (mut accepted, mut refused) = (0, 0);
        for _ in 0..50_000 {
            let mut line = lines[below(lines.len())].clone();
            for _ in 0..=below(3) {
                let at = below(line.len() + 1);
                let end = line.len().min(at + below(3));
                let other = &lines[below(lines.len())];
                let patch = match below(50) {
                    0 => words[below(words.len())].repeat(below(5000)).into_bytes(),
                    1..10 => other[below(other.len())..].to_vec(),
                    10..20 => vec![below(256) as u8],
                    20..30 => Vec::new(),
                    _ => words[below(words.len())].into(),
                };
                line.splice(at..end, patch);
            }
            match Request::parse(&line) {
                Ok(request) => {
                    accepted += 1;
                    assert!(request.wait() <= LONGEST_WAIT);
                    assert!(request.probe().is_none_or(|p| (1..=10_000).contains(&p.packets)));
                    let again = serde_json::to_vec(&request).unwrap();
                    assert_eq!(Request::parse(&again).unwrap(), request);
                }
                Err(failure) => {
                    refused += 1;
                    assert!(failure.to_string().chars().count() < 500, "{failure}");
                }
            }
        }
        assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
    }
}
