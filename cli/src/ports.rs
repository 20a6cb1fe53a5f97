//! Finding a command's ports, and making one pool for them.

use ringport::{HugePages, Pool, PoolBuilder, Port, PortBuilder};
use ringport_engine::ErrorKind;
use ringport_engine::internal::PoolSizing;
pub use ringport_engine::internal::{Found, Slot, default_name, numa_node};

use crate::failure::{Failure, Result};
use crate::{signals, units};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PagePolicy {
    /// Use them if the host has enough, and warn if not
    #[default]
    Prefer,
    /// Fail without them
    Require,
    /// Fail without 2 MiB pages
    #[value(name = "2M", alias = "2MiB", alias = "2MB")]
    Small,
    /// Fail without 1 GiB pages
    #[value(name = "1G", alias = "1GiB", alias = "1GB")]
    Large,
    /// Use ordinary pages
    Off,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
#[command(next_help_heading = "Pool")]
pub struct PoolSettings {
    /// Buffers in the pool [default: enough for every ring and worker]
    #[arg(long, value_name = "N", value_parser = units::parse_count::<usize>)]
    pub buffers: Option<usize>,
    /// Bytes in a buffer; a longer frame takes several [default: 2048]
    #[arg(long, value_name = "BYTES", value_parser = units::parse_count::<usize>)]
    pub buffer_size: Option<usize>,
    /// Whether the pool lies on huge pages
    #[arg(long, value_name = "POLICY", value_enum, default_value_t, ignore_case = true)]
    pub huge_pages: PagePolicy,
}

impl PoolSettings {
    pub fn buffer_size(&self) -> usize {
        self.buffer_size.unwrap_or(Pool::DEFAULT_BUFFER_SIZE)
    }

    /// Checks every spec, then finds every device. Nothing is changed.
    pub fn probe(&self, builders: Vec<PortBuilder>) -> Result<Vec<Found>> {
        builders.iter().try_for_each(PortBuilder::check)?;
        builders.into_iter().map(|builder| Ok(Found::probe(builder, self.buffer_size())?)).collect()
    }

    pub fn sizing(&self) -> PoolSizing {
        let huge_pages = match self.huge_pages {
            PagePolicy::Prefer => HugePages::Prefer,
            PagePolicy::Require => HugePages::Require,
            PagePolicy::Small => HugePages::Require2MiB,
            PagePolicy::Large => HugePages::Require1GiB,
            PagePolicy::Off => HugePages::Off,
        };
        PoolSizing { buffers: self.buffers, buffer_size: self.buffer_size(), huge_pages }
    }

    /// Refuses a pool that cannot be made, or cannot fill receive rings that take at least `rx`.
    pub fn check(&self, rx: usize) -> Result<()> {
        let remedy = "raise --buffers, or use fewer queues or a smaller rx-ring";
        self.sizing().buffers(rx, rx + 1).map(drop).map_err(|error| match error.kind() {
            ErrorKind::PoolTooSmall { .. } => Failure::usage(error.reason(), remedy),
            _ => error.into(),
        })
    }

    /// A pool on the cards' node, for their rings, the caches of `workers` threads, and the `held`
    /// buffers that the command keeps in hand.
    pub fn build(&self, ports: &[Found], workers: usize, held: usize) -> Result<Pool> {
        build_pool(self.sizing().pool(ports, workers, held)?.0)
    }
}

/// A large pool takes seconds to map, so this gives up at a signal.
pub fn build_pool(pool: PoolBuilder) -> Result<Pool> {
    Ok(signals::interruptible(move || pool.build(), |_| Ok(()))??)
}

/// Starts a port from a spec that the user gave.
#[allow(unsafe_code)]
pub fn builder(spec: &str) -> PortBuilder {
    // SAFETY: alone this changes nothing. Only the user can write `zero-copy=on` into a spec, as
    // commands escape what they add to one, and by that the user vouches for the peer.
    unsafe { Port::builder(spec).trust_peer() }
}

/// Has a port that reads a file give each record its time, if one of `all` writes a file. If they
/// are all files, it also passes on those that were cut short.
pub fn keep_records(port: PortBuilder, all: &[impl AsRef<str>]) -> PortBuilder {
    let file = |spec: &_, direction| crate::spec::file(AsRef::as_ref(spec), direction).is_some();
    if crate::spec::file(port.spec(), "in").is_none() || !all.iter().any(|it| file(it, "out")) {
        return port;
    }
    let port = port.prefer(ringport::Features::RX_TIMESTAMP);
    let are_files = all.iter().all(|it| file(it, "in") || file(it, "out"));
    if are_files { port.default_key("truncated", "keep") } else { port }
}
