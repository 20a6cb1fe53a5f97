//! From a spec and a program's settings to an open port.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::choice::{self, BUILT_IN};
use crate::backend::{Backend, Config, Keys, Opener};
use crate::common::error::{check_spare_descriptors, unknown_word};
use crate::common::host::Hosting;
use crate::rule::division::Reader;
use crate::{
    Class, Error, Features, MacAddr, Pool, Port, PortKind, PortOutline, PortProbe, Queues, Receive,
    Result, RssKey, Rule, Spec, rule,
};

impl Port {
    /// Starts a port from its [spec](Spec), `KIND:TARGET[,key=value...]`, such as
    /// `rdma:mlx5_0,queues=2`. A wrong spec is reported when the builder is used.
    pub fn builder(spec: impl AsRef<str>) -> PortBuilder {
        let config = Config { spec: Spec::redact(spec.as_ref()), ..Config::default() };
        PortBuilder { spec: spec.as_ref().parse(), config, backends: Vec::new() }
    }

    /// The kinds of port that come with the driver.
    pub fn kinds() -> impl Iterator<Item = PortKind> {
        BUILT_IN.into_iter().map(Backend::kind)
    }
}

/// The settings of a [`Port`], from [`Port::builder`].
///
/// A key in the port spec overrides the call of the same meaning, so that a program sets the
/// defaults and its user has the last word. A setting that the port cannot honour either fails the
/// open or is named in [`PortInfo::warnings`](crate::PortInfo::warnings).
#[derive(Clone, Debug)]
#[must_use]
pub struct PortBuilder {
    spec: Result<Spec>,
    config: Config,
    backends: Vec<Plugin>,
}

/// A panic in a back end breaks nothing of the builder's, which only calls it again.
#[derive(Debug)]
struct Plugin(AssertUnwindSafe<Arc<dyn Backend>>);

impl Clone for Plugin {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

impl PortBuilder {
    /// Adds a kind of port that the spec may name. It replaces any other of that name, even one
    /// that comes with the driver. A bare interface name never gets it.
    pub fn backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.backends.push(Plugin(AssertUnwindSafe(backend)));
        self
    }

    /// The numbers of receive and send queues of the default class, up to 256.
    pub fn queues(mut self, rx: usize, tx: usize) -> Self {
        (self.config.rx_queues, self.config.tx_queues) = (Some(rx), Some(tx));
        self
    }

    /// The sizes of the receive and send rings: powers of two from 16 to 32,768, by default 1,024.
    pub fn rings(mut self, rx: usize, tx: usize) -> Self {
        (self.config.rx_ring, self.config.tx_ring) = (Some(rx), Some(tx));
        self
    }

    /// Which traffic to take. A `memif`, `pcap` or `null` port takes all or none, and warns of
    /// [`Receive::Own`].
    pub fn receive(mut self, receive: Receive) -> Self {
        (self.config.receive, self.config.receive_in_builder) = (receive, true);
        self
    }

    /// Turns on those of `features` that the port has.
    pub fn prefer(mut self, features: Features) -> Self {
        self.config.preferred |= features;
        self
    }

    /// Turns on `features`, and fails the open if the port lacks one.
    pub fn require(mut self, features: Features) -> Self {
        self.config.required |= features;
        self
    }

    /// Puts `features` in force on any port: by the device where it can, and otherwise in software,
    /// with the same bytes and metadata. [`PortInfo::emulated`](crate::PortInfo::emulated) says which.
    /// It takes the offloads, `RSS` and `RULES`.
    pub fn emulate(mut self, features: Features) -> Self {
        self.config.emulated |= features;
        self
    }

    /// Gives each packet that the port receives this [`input_port`](crate::Packet::input_port), 0 to 254.
    pub fn number(mut self, number: u8) -> Self {
        self.config.number = Some(number);
        self
    }

    /// Lets the port send packets of `pool` too, beside those of the pool that it opens on. It takes
    /// up to 63. An rdma port registers each once and sends from it in place; other kinds copy.
    pub fn send_from(mut self, pool: &Pool) -> Self {
        self.config.other_pools.0.push(pool.clone());
        self
    }

    /// Adds a traffic class, less urgent than those added before. A port takes up to 8.
    pub fn class(mut self, class: Class) -> Self {
        self.config.classes.push(class);
        self
    }

    /// The key of the RSS hash.
    pub fn rss_key(mut self, key: RssKey) -> Self {
        self.config.rss_key = Some(key);
        self
    }

    /// Leaves TCP and UDP ports out of the RSS hash, so that fragments stay with their flow.
    pub fn rss_addresses_only(mut self) -> Self {
        self.config.hashes_only_addresses = true;
        self
    }

    /// Adds an address for [`Receive::Own`], up to 128. The first is the port's own.
    pub fn mac(mut self, mac: MacAddr) -> Self {
        self.config.macs.push(mac);
        self
    }

    /// Adds flow rules, in force before the first frame arrives. They come after those added
    /// before, and after the spec's `rule` keys. A rule with a mark requires [`Features::RX_MARK`].
    pub fn rules(mut self, rules: impl IntoIterator<Item = Rule>) -> Self {
        self.config.rules.extend(rules.into_iter().take(rule::MAX_RULES + 1));
        self
    }

    /// Lets the spec ask for `zero-copy=on`, with which a memif port hands the pool to its peer.
    /// Alone it changes nothing.
    ///
    /// # Safety
    /// The peer can then write to any packet of the pool, even one that Rust code has borrowed.
    /// The caller vouches that whoever serves the socket writes only to the buffers that the
    /// protocol lends it, and to none once it has closed the socket.
    #[allow(unsafe_code)]
    pub unsafe fn trust_peer(mut self) -> Self {
        self.config.trusts_peer = true;
        self
    }

    /// Gives a key this value unless the spec has it. The spec is still shown as it was written.
    pub fn default_key(mut self, key: &str, value: &str) -> Self {
        if let Ok(spec) = &mut self.spec
            && spec.get(key).is_none()
        {
            spec.set(key, value);
        }
        self
    }

    /// Appends `keys`, such as `mode=direct,rx-ring=4Ki`, to the spec, as if they had been given in it.
    pub fn with_keys(mut self, keys: &str) -> Self {
        if let Ok(spec) = &self.spec
            && !keys.is_empty()
        {
            let text = format!("{spec},{keys}");
            (self.spec, self.config.spec) = (text.parse(), Spec::redact(&text));
        }
        self
    }

    /// Takes `key` out of the spec, so that the call of the same meaning has the last word.
    pub fn without_key(mut self, key: &str) -> Self {
        if let Ok(spec) = &mut self.spec
            && spec.get(key).is_some()
        {
            self.config.spec = Spec::redact(&spec.remove(key).to_string());
        }
        self
    }

    /// Takes out every flow rule so far, those of the spec too.
    pub fn without_rules(mut self) -> Self {
        self.config.rules.clear();
        self.without_key("rule")
    }

    /// The spec as it may be shown, without [its secrets](Spec::redact).
    pub fn spec(&self) -> &str {
        &self.config.spec
    }

    /// The kind that the spec names, whether or not its keys are right. `None` for a bare interface
    /// name, an unknown kind or a malformed spec.
    pub fn kind(&self) -> Option<PortKind> {
        Some(self.find_backend(self.spec.as_ref().ok()?.kind()?).ok()?.kind())
    }

    fn find_backend(&self, name: &str) -> Result<&dyn Backend> {
        let added = self.backends.iter().map(|plugin| &**plugin.0);
        let all: Vec<&dyn Backend> = BUILT_IN.into_iter().chain(added).collect();
        let names: Vec<&str> = all.iter().map(|backend| backend.kind().name).collect();
        let found = names.iter().rposition(|known| known.eq_ignore_ascii_case(name));
        found.map(|at| all[at]).ok_or_else(|| unknown_word("a kind of port", name, &names))
    }

    /// Runs `step` on the settings that the calls and the spec come to, and names the port in errors.
    fn resolve<T>(&self, step: impl FnOnce(&Config, &dyn Opener) -> Result<T>) -> Result<T> {
        let run = || {
            let spec = self.spec.clone()?;
            let mut config = Config { target: spec.target().into(), ..self.config.clone() };
            let backend = spec.kind().map(|name| self.find_backend(name));
            let mut keys = Keys::new(spec);
            config.apply(&mut keys)?;
            config.validate()?;
            let opener = match backend.transpose()? {
                Some(backend) => choice::named(backend, &mut config, keys)?,
                None => choice::bare(&mut config, &keys)?,
            };
            step(&config, &*opener)
        };
        run().map_err(|error| error.on(&self.config.spec))
    }

    /// Checks the spec and the settings without looking for the device.
    pub fn check(&self) -> Result<()> {
        self.resolve(|config, opener| opener.check(config))
    }

    /// Does what [`check`](Self::check) does, and returns the settings that would be in force. So it
    /// also refuses a required feature that the kind of port never has.
    ///
    /// ```
    /// let port = ringport::Port::builder("rdma:mlx5_0,rx-queues=2").queues(4, 4).outline()?;
    /// assert_eq!((port.rx_queues, port.tx_queues), (Some(2), Some(4)));
    /// # Ok::<(), ringport::Error>(())
    /// ```
    pub fn outline(&self) -> Result<PortOutline> {
        self.resolve(|config, opener| {
            config.negotiate(config.kind.features)?;
            opener.check(config)?;
            let mut outline = PortOutline::new(config);
            opener.outline(config, &mut outline);
            Ok(outline)
        })
    }

    /// Finds the device without changing anything, to learn what pool the port will need.
    /// `buffer_size` is that of the pool to be.
    pub fn probe(&self, buffer_size: usize) -> Result<PortProbe> {
        self.with_device(|config, opener| {
            let mut probe = opener.probe(config, buffer_size.max(1))?;
            let config = config.counted(probe.kind, probe.rx_queues, probe.tx_queues);
            let spreads = config.all_rx_queues() > probe.rx_queues
                || !probe.kind.features.contains(Features::RULES)
                    && config.all_rx_queues() > 1
                    && config.wanted().intersects(Features::STEERING);
            (probe.rx_queues, probe.tx_queues) = (config.all_rx_queues(), config.tx_total());
            // The frames that one queue hands to another wait in a ring of its own.
            probe.rx_buffers += if spreads { probe.rx_queues * config.rx_ring() } else { 0 };
            Ok(probe)
        })
    }

    /// Opens the port on `pool`. Traffic flows once this returns; a failure leaves nothing behind.
    pub fn open(&self, pool: &Pool) -> Result<(Port, Queues)> {
        self.with_device(|config, opener| {
            Ok(Port::assemble(opener.open(config, pool)?, config, pool))
        })
    }

    /// The same settings for a port that uses a host's buffers.
    pub(super) fn for_host(&self, hosting: Hosting) -> Self {
        let mut builder = self.clone();
        builder.config.host = Some(Arc::new(hosting));
        builder
    }

    /// The same settings for a port whose rules a forwarder shares.
    #[doc(hidden)]
    pub fn read_by(mut self, reader: Reader) -> Self {
        self.config.reader = Some(reader);
        self
    }

    /// Runs a step that looks for the device, and keeps a resource limit from seeming its absence.
    fn with_device<T>(&self, step: impl FnOnce(&Config, &dyn Opener) -> Result<T>) -> Result<T> {
        self.resolve(|config, opener| {
            check_spare_descriptors()?;
            step(config, opener).map_err(Error::unless_out_of_memory)
        })
    }
}
