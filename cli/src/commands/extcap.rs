//! `ringport extcap`: what Wireshark runs to list ports and to capture from one.

use std::path::{Path, PathBuf};

use clap::{Args, FromArgMatches};
use ringport::rdma_devices;
use ringport_traffic::Bpf;

use super::capture;
use crate::failure::{Failure, Result};
use crate::{output, spec};

/// The interface that stands for any spec. A card's is its spec with this before it.
const ANY: &str = "ringport";

/// The flags are Wireshark's, but for `--port`.
#[derive(Debug, clap::Args)]
pub struct Settings {
    /// List the interfaces
    #[arg(long)]
    extcap_interfaces: bool,
    /// Wireshark's version
    #[arg(long, value_name = "VERSION", num_args = 0..=1, require_equals = true)]
    extcap_version: Option<Option<String>>,
    /// The interface that the other flags are about
    #[arg(long, value_name = "NAME")]
    extcap_interface: Option<String>,
    /// List its link types
    #[arg(long)]
    extcap_dlts: bool,
    /// List its options
    #[arg(long)]
    extcap_config: bool,
    /// Capture from it
    #[arg(long, requires_all = ["fifo", "extcap_interface"])]
    capture: bool,
    /// The pipe to capture into
    #[arg(long, value_name = "PATH")]
    fifo: Option<PathBuf>,
    /// A filter to check, or to capture with
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true)]
    extcap_capture_filter: Option<String>,
    /// The port to capture from, in place of the interface's own
    #[arg(long, value_name = "SPEC")]
    port: Option<String>,
}

fn interfaces() -> String {
    let cards = rdma_devices().into_iter().filter(|card| card.ethernet).map(|card| {
        let (spec, name) = (spec::for_card(&card), card.interface.map(|it| format!(" ({it})")));
        format!(
            "\ninterface {{value={ANY}-{spec}}}{{display=Ringport {spec}{}}}",
            name.unwrap_or_default()
        )
    });
    format!(
        "extcap {{version={}}}{{display=Ringport}}\ninterface {{value={ANY}}}{{display=Ringport, any port}}{}",
        env!("CARGO_PKG_VERSION"),
        String::from_iter(cards)
    )
}

impl Settings {
    fn own_port(&self) -> Option<&str> {
        self.extcap_interface.as_deref()?.strip_prefix(ANY)?.strip_prefix('-')
    }

    fn capture(&self, fifo: &Path) -> Result<()> {
        let port = self.port.as_deref().filter(|it| !it.is_empty()).or(self.own_port());
        let port =
            port.ok_or(Failure::usage("no port is given", "set one in the interface's options"))?;
        let mut words =
            Vec::from(["--format=pcap", "--idle=sleep", "--interval=0"].map(Into::into));
        words.extend(self.extcap_capture_filter.iter().map(|it| format!("--bpf={it}").into()));
        words.extend(["--".into(), port.into(), fifo.into()]);
        let flags = capture::Settings::augment_args(clap::Command::new("")).no_binary_name(true);
        let settings = flags.try_get_matches_from::<_, std::ffi::OsString>(words);
        let settings = settings.and_then(|found| capture::Settings::from_arg_matches(&found));
        let settings = settings.map_err(|error| Failure::Usage(error.to_string()))?;
        // Wireshark shows any line of the log as an error, and ends a capture by leaving.
        match output::quietly(|| capture::run(&settings)) {
            Err(Failure::Stopped) => Ok(()),
            Err(failure) if failure.to_string().contains("reading it has gone") => Ok(()),
            outcome => outcome,
        }
    }
}

pub fn run(settings: &Settings) -> Result<()> {
    if let Some(fifo) = settings.fifo.as_ref().filter(|_| settings.capture) {
        settings.capture(fifo)
    } else if settings.extcap_dlts {
        output::print("dlt {number=1}{name=EN10MB}{display=Ethernet}")
    } else if settings.extcap_config {
        output::print(format_args!(
            "arg {{number=0}}{{call=--port}}{{display=Port}}{{type=string}}{{required={}}}\
             {{tooltip=A spec, such as rdma:mlx5_0,queues=4 or memif:/run/vpp/memif.sock}}",
            settings.own_port().is_none()
        ))
    } else if let Some(expression) = &settings.extcap_capture_filter {
        Bpf::compile(expression).err().map_or(Ok(()), |error| output::print(error.reason()))
    } else {
        output::print(interfaces())
    }
}
