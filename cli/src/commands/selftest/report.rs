//! The report: what the test ran on, and each result.

use std::fmt;

use ringport::RdmaDevice;
use serde::Serialize;

use super::rig::End;
use super::speed::Speed;
use crate::host;
use crate::report::LinkState;

/// The board id that the model reports, and the start of its library's name.
const MODEL_BOARD: &str = "RINGPORT_MODEL";
const MODEL_LIBRARY: &str = "libringport_model";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RanOn {
    Hardware,
    Model,
    Unconfirmed,
}

impl RanOn {
    /// Any sign of the model settles it, and hardware is claimed only when both cards vouch for it.
    fn judge(ports: &[PortFacts], model_is_loaded: bool) -> Self {
        let is_card = |port: &PortFacts| {
            port.card.is_some() && port.board_id.is_some() && port.firmware.is_some()
        };
        if model_is_loaded || ports.iter().any(|port| port.board_id.as_deref() == Some(MODEL_BOARD))
        {
            Self::Model
        } else if ports.iter().all(is_card) {
            Self::Hardware
        } else {
            Self::Unconfirmed
        }
    }
}

impl fmt::Display for RanOn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hardware => "hardware",
            Self::Model => "the model, so no result or rate is a card's",
            Self::Unconfirmed => "ports that do not both report a ConnectX",
        })
    }
}

#[derive(Clone, Default, Serialize)]
struct PortFacts {
    spec: String,
    card: Option<&'static str>,
    board_id: Option<String>,
    firmware: Option<String>,
    pci_address: Option<String>,
    interface: Option<String>,
    mtu: Option<usize>,
    link: Option<LinkState>,
}

impl PortFacts {
    fn of(end: &End) -> Self {
        let spec = end.spec.clone();
        let Some(card) = end.card.clone() else { return Self { spec, ..Self::default() } };
        let RdmaDevice { model, board_id, firmware, pci_address, interface, mtu, link, .. } = card;
        let link = Some(link.into());
        Self { spec, card: model, board_id, firmware, pci_address, interface, mtu, link }
    }
}

impl fmt::Display for PortFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            Some(self.spec.clone()),
            self.card.map(Into::into),
            self.board_id.as_ref().map(|id| format!("board {id}")),
            self.firmware.as_ref().map(|version| format!("firmware {version}")),
            self.pci_address.clone(),
            self.interface.clone(),
            self.mtu.map(|mtu| format!("MTU {mtu}")),
            self.link.map(|link| format!("link {link}")),
        ];
        f.write_str(&facts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

#[derive(Serialize)]
pub struct Setting {
    pub ran_on: RanOn,
    ringport_version: &'static str,
    kernel: Option<String>,
    architecture: &'static str,
    cpu: Option<String>,
    libraries: Vec<String>,
    ports: [PortFacts; 2],
}

impl Setting {
    pub fn of(ends: &[End; 2]) -> Self {
        let ports = ends.each_ref().map(PortFacts::of);
        let used = ends.iter().any(|end| end.card.is_some()).then(host::load_libraries);
        Self {
            ran_on: RanOn::judge(&ports, host::mapped_file(MODEL_LIBRARY).is_some()),
            ringport_version: env!("CARGO_PKG_VERSION"),
            kernel: host::read("/proc/sys/kernel/osrelease"),
            architecture: std::env::consts::ARCH,
            cpu: host::field("/proc/cpuinfo", "model name"),
            libraries: used.into_iter().flatten().flatten().collect(),
            ports,
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let linux = self.kernel.as_ref().map(|release| format!("Linux {release}"));
        let host = linux.into_iter().chain([self.architecture.into()]).chain(self.cpu.clone());
        let host: Vec<String> = host.chain(self.libraries.iter().cloned()).collect();
        writeln!(f, "Ringport {} selftest on {}", self.ringport_version, self.ran_on)?;
        writeln!(f, "host    {}", host.join(", "))?;
        writeln!(f, "port A  {}\nport B  {}", self.ports[0], self.ports[1])
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    Fail,
    Skip,
    Note,
}

#[derive(Serialize)]
pub struct Entry {
    pub name: &'static str,
    pub path: &'static str,
    /// The sending port's place in `ports`.
    pub sender: usize,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<Speed>,
    /// Counters and rings after a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Pass => "pass",
            Status::Fail => "FAIL",
            Status::Skip => "skip",
            Status::Note => "note",
        };
        let way = ["A>B", "B>A"][self.sender];
        write!(f, "{status}  {:17}  {:6}  {way}  {}", self.name, self.path, self.detail)
    }
}

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub seconds: f64,
    pub passed: bool,
    /// The names of the checks that failed, each once.
    pub failed: Vec<&'static str>,
    #[serde(flatten)]
    pub setting: Setting,
    pub checks: Vec<Entry>,
}

/// What follows the results, which are printed as they come.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((entry, state)) = self.checks.iter().find_map(|e| Some((e, e.state.as_ref()?)))
        {
            writeln!(f, "\nCounters and rings when {} failed:\n{state}", entry.name)?;
        }
        let count = |status| self.checks.iter().filter(|entry| entry.status == status).count();
        write!(
            f,
            "\n{} passed, {} failed, {} skipped and {} noted in {:.1} s, on {}",
            count(Status::Pass),
            count(Status::Fail),
            count(Status::Skip),
            count(Status::Note),
            self.seconds,
            self.setting.ran_on
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_is_claimed_only_for_two_cards_and_no_sign_of_the_model() {
        let card = PortFacts {
            card: Some("ConnectX-5"),
            board_id: Some("MT_0000000008".into()),
            firmware: Some("16.35.3006".into()),
            ..PortFacts::default()
        };
        let beside_card = |other: PortFacts, loaded| RanOn::judge(&[card.clone(), other], loaded);
        let model = PortFacts { board_id: Some(MODEL_BOARD.into()), ..card.clone() };
        let nameless = PortFacts { board_id: None, ..card.clone() };
        assert_eq!(beside_card(card.clone(), false), RanOn::Hardware);
        assert_eq!(beside_card(card.clone(), true), RanOn::Model);
        assert_eq!(beside_card(model, false), RanOn::Model);
        assert_eq!(beside_card(nameless, false), RanOn::Unconfirmed);
        assert_eq!(beside_card(PortFacts::default(), false), RanOn::Unconfirmed);
    }
}
