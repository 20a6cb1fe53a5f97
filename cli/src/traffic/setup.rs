//! When and with what a report was made.

use std::time::SystemTime;
use std::{env, fs};

use ringport::{Spec, rdma_devices};
use serde::Serialize;

use super::supervisor::Pinned;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Provenance {
    /// The start, in UTC.
    pub date: String,
    pub versions: Versions,
    pub setup: Setup,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Versions {
    pub ringport: &'static str,
    pub kernel: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Setup {
    pub command: String,
    pub host: String,
    pub processor: Option<String>,
    pub cores: Vec<usize>,
    /// Each as it was announced, with a card's model and firmware.
    pub ports: Vec<String>,
}

impl Provenance {
    pub fn new(Pinned { session, cores, .. }: &Pinned) -> Self {
        let (system, cards) = (rustix::system::uname(), rdma_devices());
        let word = |word: String| {
            if word.contains(char::is_whitespace) { format!("'{word}'") } else { word }
        };
        let words = env::args_os().skip(1).map(|it| word(Spec::redact(&it.to_string_lossy())));
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let processor =
            processors.lines().find_map(|it| it.strip_prefix("model name")?.split_once(':'));
        let ports = session.ports.iter().filter_map(|slot| {
            let card = cards
                .iter()
                .find(|it| it.interface.is_some() && it.interface == slot.info().interface);
            let model = card.and_then(|it| it.model).map(|it| format!(", {it}"));
            let firmware =
                card.and_then(|it| it.firmware.as_ref()).map(|it| format!(", firmware {it}"));
            Some(format!(
                "{}{}{}",
                slot.announcement().next()?,
                model.unwrap_or_default(),
                firmware.unwrap_or_default()
            ))
        });
        Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            versions: Versions {
                ringport: env!("CARGO_PKG_VERSION"),
                kernel: system.release().to_string_lossy().into(),
            },
            setup: Setup {
                command: words.fold("ringport".into(), |line: String, word| line + " " + &word),
                host: system.nodename().to_string_lossy().into(),
                processor: processor.map(|it| it.1.trim().into()),
                cores: cores.clone(),
                ports: ports.collect(),
            },
        }
    }

    /// For people to read.
    pub fn lines(&self) -> Vec<String> {
        let Self { date, versions: Versions { ringport, kernel }, setup } = self;
        let processor = setup.processor.as_ref().map_or(String::new(), |it| format!(" of {it}"));
        let made = format!(
            "Made at {date} by Ringport {ringport} on {}, with Linux {kernel} and cores {:?}{processor}.",
            setup.host, setup.cores
        );
        [made, setup.command.clone()].into_iter().chain(setup.ports.iter().cloned()).collect()
    }
}
