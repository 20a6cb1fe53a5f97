//! Finds the records in a pcap or pcapng stream.
//!
//! Nothing is consumed until all of it has been seen, so any step can be tried again after a pipe
//! ran dry.

use std::ops::Range;

use super::format::{
    BYTE_ORDER_MAGIC, ENHANCED_PACKET, INTERFACE, LONGEST_RECORD, NANOS, OPTION_RESOLUTION,
    PCAP_NANO_MAGIC, SECTION,
};
use super::input::{Input, LONGEST_BLOCK, Stop};
use super::link::{self, LinkType};
use crate::{Error, ErrorKind};

const PCAP_MICRO_MAGIC: u32 = 0xa1b2_c3d4;
/// Kuznetzov's variant, with eight more bytes in each record's header.
const PCAP_MODIFIED_MAGIC: u32 = 0xa1b2_cd34;
const PCAP_HEADER: usize = 24;
const OLD_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
/// A block's type, and its length before and after.
const BLOCK_FRAME: usize = 12;
const OPTION_FCS_LEN: u16 = 13;
const OPTION_TIME_OFFSET: u16 = 14;
const MOST_INTERFACES: usize = 65_536;
/// How far into a file an interface that can be read is looked for.
const SEARCH_LIMIT: u64 = 64 << 20;

/// One packet, still unread in the input.
pub struct Record {
    pub link: LinkType,
    pub nanoseconds: Option<u64>,
    /// Its bytes in `Input::unread`, without any FCS.
    pub data: Range<usize>,
    /// Its length before the capture cut it; never less than that of `data`.
    pub wire_len: usize,
    /// How much to consume to get past it.
    pub size: usize,
}

/// A file's byte order.
#[derive(Clone, Copy)]
struct Order {
    big: bool,
}

impl Order {
    /// The order in which `bytes` begin with `magic`.
    fn of(bytes: &[u8], magic: u32) -> Option<Self> {
        [false, true].map(|big| Self { big }).into_iter().find(|order| order.u32(bytes, 0) == magic)
    }

    #[inline]
    fn little_endian<const N: usize>(self, bytes: &[u8], at: usize) -> [u8; N] {
        let mut field = *bytes.get(at..).and_then(<[u8]>::first_chunk).unwrap_or(&[0; N]);
        if self.big {
            field.reverse();
        }
        field
    }

    fn u16(self, bytes: &[u8], at: usize) -> u16 {
        u16::from_le_bytes(self.little_endian(bytes, at))
    }

    #[inline]
    fn u32(self, bytes: &[u8], at: usize) -> u32 {
        u32::from_le_bytes(self.little_endian(bytes, at))
    }

    #[inline]
    fn len(self, bytes: &[u8], at: usize) -> usize {
        self.u32(bytes, at) as usize
    }
}

#[derive(Clone, Copy)]
struct Interface {
    link: LinkType,
    snap_len: usize,
    fcs_len: usize,
    ticks_a_second: u128,
    /// Set where a tick is a whole number of nanoseconds, which saves a division.
    nanos_a_tick: Option<u64>,
    offset_seconds: i64,
}

impl Interface {
    fn new(link: u16, snap_len: usize) -> Self {
        let link = LinkType::from_number(link);
        let (ticks_a_second, nanos_a_tick) = (1_000_000, Some(1000));
        Self { link, snap_len, fcs_len: 0, ticks_a_second, nanos_a_tick, offset_seconds: 0 }
    }

    /// The top bit chooses between powers of two and of ten.
    fn set_resolution(&mut self, code: u8) {
        let base: u128 = if code & 0x80 == 0 { 10 } else { 2 };
        self.ticks_a_second = base.saturating_pow((code & 0x7f).into());
        let whole = u128::from(NANOS) % self.ticks_a_second == 0;
        self.nanos_a_tick = whole.then(|| NANOS / self.ticks_a_second as u64);
    }

    #[inline]
    fn nanoseconds(&self, ticks: u64) -> u64 {
        let since_offset = match self.nanos_a_tick {
            Some(nanos) => u128::from(ticks) * u128::from(nanos),
            None => u128::from(ticks) * u128::from(NANOS) / self.ticks_a_second,
        };
        let time = since_offset as i128 + i128::from(self.offset_seconds) * i128::from(NANOS);
        time.clamp(0, u64::MAX.into()) as u64
    }

    #[inline]
    fn record(&self, ticks: Option<u64>, data: Range<usize>, wire: usize, size: usize) -> Record {
        let wire_len = wire.max(data.len()).saturating_sub(self.fcs_len);
        let data = data.start..data.start + data.len().min(wire_len);
        let nanoseconds = ticks.map(|ticks| self.nanoseconds(ticks));
        Record { link: self.link, nanoseconds, data, wire_len, size }
    }
}

#[derive(Clone, Copy)]
enum State {
    Start,
    /// Past the choice of whether to unzip.
    Magic,
    Pcap {
        header: usize,
    },
    Pcapng,
    /// Within a pcapng block that is of no use, which may be of any size.
    Skipping {
        left: usize,
    },
}

pub struct Reader {
    pub input: Input,
    state: State,
    order: Order,
    interfaces: Vec<Interface>,
    has_usable_link: bool,
    first_foreign_link: Option<u16>,
}

impl Reader {
    pub fn new(input: Input) -> Self {
        Self {
            input,
            state: State::Start,
            order: Order { big: false },
            interfaces: Vec::new(),
            has_usable_link: false,
            first_foreign_link: None,
        }
    }

    /// Whether an interface has been seen whose packets can be made Ethernet frames.
    pub fn has_usable_link(&self) -> bool {
        self.has_usable_link
    }

    /// After `Stop::End`: whether the file stopped short.
    pub fn was_cut(&self) -> bool {
        self.input.was_cut() || matches!(self.state, State::Skipping { .. })
    }

    /// Returns the next record, for the caller to consume, or gets past one thing that is not one.
    #[inline]
    pub fn step(&mut self) -> Result<Option<Record>, Stop> {
        let step = match self.state {
            State::Pcap { header } => self.pcap_record(header).map(Some),
            State::Pcapng => self.block(),
            State::Skipping { left } => self.skip(left).map(|()| None),
            State::Start | State::Magic => self.start().map(|()| None),
        };
        if self.has_usable_link { step } else { self.check_link_types(step) }
    }

    #[cold]
    fn check_link_types<T>(&self, step: Result<T, Stop>) -> Result<T, Stop> {
        let ended = matches!(step, Err(Stop::End));
        let no_more_interfaces = ended
            || matches!(self.state, State::Pcap { .. })
            || self.input.position() > SEARCH_LIMIT;
        match self.first_foreign_link {
            Some(number) if no_more_interfaces => Err(Stop::Failed(Error::unsupported(
                format!("the input holds {}, which Ethernet cannot carry", link::name(number)),
                "use a capture of Ethernet, Linux cooked, raw IP or loopback packets",
            ))),
            _ if ended && self.input.position() == 0 => Err(not_a_capture("it is too short")),
            _ => step,
        }
    }

    #[cold]
    fn start(&mut self) -> Result<(), Stop> {
        if let State::Start = self.state {
            self.input.unpack()?;
            self.state = State::Magic;
        }
        let magic = self.input.need(4)?;
        if Order::of(magic, SECTION).is_some() {
            self.state = State::Pcapng;
            return Ok(());
        }
        let variants =
            [(PCAP_MICRO_MAGIC, 6, 16), (PCAP_NANO_MAGIC, 9, 16), (PCAP_MODIFIED_MAGIC, 6, 24)];
        let (order, resolution, header) = variants
            .into_iter()
            .find_map(|(known, digits, header)| Some((Order::of(magic, known)?, digits, header)))
            .ok_or_else(|| not_a_capture(&format!("it begins with {magic:02x?}")))?;
        let head = self.input.need(PCAP_HEADER)?;
        check_version("pcap", order.u16(head, 4), 2)?;
        let link = order.u32(head, 20);
        let mut interface = Interface::new(link as u16, order.len(head, 16));
        interface.set_resolution(resolution);
        // Bit 26 says that the top four bits count the FCS, in pairs of bytes.
        interface.fcs_len = if link & 1 << 26 == 0 { 0 } else { 2 * (link >> 28) as usize };
        self.input.consume(PCAP_HEADER);
        (self.order, self.state) = (order, State::Pcap { header });
        self.add(interface)
    }

    fn add(&mut self, interface: Interface) -> Result<(), Stop> {
        if self.interfaces.len() == MOST_INTERFACES {
            let what = format!("a section has more than {MOST_INTERFACES} interfaces");
            return Err(self.damaged(&what));
        }
        match interface.link {
            LinkType::Other(number) => _ = self.first_foreign_link.get_or_insert(number),
            _ => self.has_usable_link = true,
        }
        self.interfaces.push(interface);
        Ok(())
    }

    #[inline]
    fn pcap_record(&mut self, header: usize) -> Result<Record, Stop> {
        let (order, head) = (self.order, self.input.need(header)?);
        let [seconds, fraction, captured, wire] = [0, 4, 8, 12].map(|at| order.len(head, at));
        self.check_record_len(captured)?;
        let size = header + captured;
        self.input.need(size)?;
        let interface = self.interface(0)?;
        let ticks = seconds as u64 * interface.ticks_a_second as u64 + fraction as u64;
        Ok(interface.record(Some(ticks), header..size, wire, size))
    }

    #[inline]
    fn block(&mut self) -> Result<Option<Record>, Stop> {
        let head = self.input.need(BLOCK_FRAME)?;
        let kind = self.order.u32(head, 0);
        let order = match kind {
            SECTION => Order::of(&head[8..], BYTE_ORDER_MAGIC),
            _ => Some(self.order),
        };
        let Some((order, size)) = order.map(|order| (order, order.len(head, 4))) else {
            return Err(self.damaged("a section has no byte order mark"));
        };
        self.order = order;
        let fields = match kind {
            ENHANCED_PACKET | OLD_PACKET => 20,
            SECTION => 16,
            INTERFACE => 8,
            SIMPLE_PACKET => 4,
            _ => 0,
        };
        if size < BLOCK_FRAME + fields || size % 4 != 0 {
            return Err(self.damaged(&format!("a block claims to be {size} bytes long")));
        }
        match kind {
            ENHANCED_PACKET | OLD_PACKET => return self.timed_packet(kind, size).map(Some),
            SIMPLE_PACKET => return self.simple_packet(size).map(Some),
            SECTION => {
                check_version("pcapng", order.u16(self.whole_block(size)?, 12), 1)?;
                self.interfaces.clear();
            }
            INTERFACE => {
                let interface = read_interface(self.whole_block(size)?, order);
                self.add(interface)?;
            }
            _ => return self.skip(size).map(|()| None),
        }
        self.input.consume(size);
        Ok(None)
    }

    #[inline]
    fn whole_block(&mut self, size: usize) -> Result<&[u8], Stop> {
        if size > LONGEST_BLOCK {
            return Err(self.too_large("block", size, LONGEST_BLOCK));
        }
        if self.order.len(self.input.need(size)?, size - 4) != size {
            return Err(self.damaged("a block's two lengths differ"));
        }
        self.input.need(size)
    }

    #[inline]
    fn timed_packet(&mut self, kind: u32, size: usize) -> Result<Record, Stop> {
        const DATA: usize = 28;
        let (order, head) = (self.order, self.input.need(DATA)?);
        let id = if kind == OLD_PACKET { order.u16(head, 8).into() } else { order.len(head, 8) };
        let [high, low, captured, wire] = [12, 16, 20, 24].map(|at| order.len(head, at));
        self.check_record_len(captured)?;
        if DATA + captured + 4 > size {
            return Err(self.damaged("a packet is longer than its block"));
        }
        self.whole_block(size)?;
        let ticks = (high as u64) << 32 | low as u64;
        Ok(self.interface(id)?.record(Some(ticks), DATA..DATA + captured, wire, size))
    }

    fn simple_packet(&mut self, size: usize) -> Result<Record, Stop> {
        const DATA: usize = 12;
        let wire = self.order.len(self.input.need(DATA)?, 8);
        let interface = *self.interface(0)?;
        let snap_len = if interface.snap_len == 0 { usize::MAX } else { interface.snap_len };
        let captured = wire.min(snap_len).min(size - DATA - 4);
        self.check_record_len(captured)?;
        self.whole_block(size)?;
        Ok(interface.record(None, DATA..DATA + captured, wire, size))
    }

    fn skip(&mut self, left: usize) -> Result<(), Stop> {
        self.input.need(1)?;
        let count = left.min(self.input.unread().len());
        self.input.consume(count);
        self.state =
            if count == left { State::Pcapng } else { State::Skipping { left: left - count } };
        Ok(())
    }

    #[inline]
    fn interface(&self, id: usize) -> Result<&Interface, Stop> {
        let missing = || self.damaged(&format!("a packet is from an unknown interface, {id}"));
        self.interfaces.get(id).ok_or_else(missing)
    }

    #[inline]
    fn check_record_len(&self, len: usize) -> Result<(), Stop> {
        if len > LONGEST_RECORD {
            Err(self.too_large("record", len, LONGEST_RECORD))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn too_large(&self, what: &str, len: usize, limit: usize) -> Stop {
        let at = self.input.position();
        Stop::Failed(Error::unsupported(
            format!("the {what} at byte {at} of the input has {len} bytes; the limit is {limit}"),
            "if the file is not damaged, shorten its records with editcap -s",
        ))
    }

    #[cold]
    fn damaged(&self, what: &str) -> Stop {
        let reason = format!("the input is damaged at byte {}: {what}", self.input.position());
        Stop::Failed(Error::new(ErrorKind::Io, reason).with_remedy("repair it with pcapfix"))
    }
}

fn read_interface(block: &[u8], order: Order) -> Interface {
    let mut interface = Interface::new(order.u16(block, 8), order.len(block, 12));
    let mut options = &block[16..block.len() - 4];
    while let Some(rest) = options.get(4..) {
        let len = usize::from(order.u16(options, 2));
        match (order.u16(options, 0), rest.get(..len)) {
            (0, _) | (_, None) => break,
            (OPTION_RESOLUTION, Some(&[code])) => interface.set_resolution(code),
            // The standard counts bits, and some writers count bytes.
            (OPTION_FCS_LEN, Some(&[fcs])) => {
                interface.fcs_len = if fcs < 8 { fcs } else { fcs / 8 }.into();
            }
            (OPTION_TIME_OFFSET, Some(value)) => {
                interface.offset_seconds = i64::from_le_bytes(order.little_endian(value, 0));
            }
            _ => {}
        }
        options = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    interface
}

fn check_version(format: &str, major: u16, known: u16) -> Result<(), Stop> {
    if major == known {
        return Ok(());
    }
    Err(not_a_capture(&format!("it is {format} version {major}, not {known}")))
}

#[cold]
fn not_a_capture(why: &str) -> Stop {
    Stop::Failed(Error::unsupported(
        format!("the input is not a pcap or pcapng file: {why}"),
        "convert it with editcap -F pcapng, or unpack it if it is packed with other than gzip, zstd or lz4",
    ))
}
