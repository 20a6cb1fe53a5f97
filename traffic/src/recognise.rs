//! Finding a test packet in a frame, whatever a device has put around it or taken away.

use crate::checksum;
use crate::ethernet::{IPV4, IPV6, array, be16, network_layer};
use crate::frame::{self, PATTERN};
use crate::layers::{Kind, Layer, TCP, UDP, layers};
use crate::signature::{self, COUNTER, Signature, TIME};

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Intact(Signature),
    Corrupt,
}

/// `None` for a frame that is not a test frame. What a router or a NAT may change is not held
/// against it, so long as the checksums were kept right.
#[inline]
pub fn inspect(frame: &[u8]) -> Option<Verdict> {
    let plain = || {
        let (network, ethertype) = network_layer(frame)?;
        let ip = frame.get(network..)?;
        let (header, protocol) = match ethertype {
            IPV4 => (usize::from(ip.first()? & 15) * 4, *ip.get(9)?),
            IPV6 => (40, *ip.get(6)?),
            _ => return None,
        };
        Segment { ip, ipv6: ethertype == IPV6, header, protocol }.generated()
    };
    match plain() {
        intact @ Some(Verdict::Intact(_)) => intact,
        other => search(frame).map(|(verdict, _)| verdict).or(other),
    }
}

/// Looks at every depth, and gives the transport header too. A tunnel's bytes can look like a
/// signature, so the innermost counts.
#[inline(never)]
pub fn search(frame: &[u8]) -> Option<(Verdict, Layer)> {
    let (mut found, mut outer) = (None, Layer { kind: Kind::Ethernet, at: 0 });
    for layer in layers(frame) {
        let ip = std::mem::replace(&mut outer, layer);
        if !layer.kind.has_ports() {
            continue;
        }
        let segment = Segment {
            ip: &frame[ip.at..],
            ipv6: ip.kind == Kind::Ipv6,
            header: layer.at - ip.at,
            protocol: if layer.kind == Kind::Tcp { TCP } else { UDP },
        };
        let verdict = segment.captured().or_else(|| segment.generated());
        found = verdict.map(|verdict| (verdict, layer)).or(found);
    }
    found
}

struct Segment<'a> {
    ip: &'a [u8],
    ipv6: bool,
    /// The bytes before the transport header.
    header: usize,
    protocol: u8,
}

impl Segment<'_> {
    /// The transport header and its payload, by the IP header's length.
    #[inline(always)]
    fn whole(&self) -> Option<&[u8]> {
        let end = match self.ipv6 {
            true => 40 + usize::from(be16(self.ip, 4)?),
            false => be16(self.ip, 2)?.into(),
        };
        self.ip.get(self.header..end)
    }

    #[inline(always)]
    fn has_right_checksums(&self, whole: &[u8]) -> Option<bool> {
        let addresses = self.ip.get(if self.ipv6 { 8..40 } else { 12..20 })?;
        let sum =
            checksum::pseudo_header(addresses, self.protocol, whole.len()) + checksum::sum(whole);
        let unsummed = self.protocol == UDP && !self.ipv6 && be16(whole, 6)? == 0;
        Some(
            (unsummed || checksum::is_valid(sum))
                && (self.ipv6 || checksum::is_valid(checksum::sum(self.ip.get(..self.header)?))),
        )
    }

    #[inline(always)]
    fn generated(&self) -> Option<Verdict> {
        let (tcp, transport) = (self.protocol == TCP, self.ip.get(self.header..)?);
        let stamp = frame::stamp_offset(tcp);
        let (time, after) = transport.get(stamp..)?.split_first_chunk()?;
        if !(tcp || self.protocol == UDP) || !after.starts_with(&signature::MAGIC) {
            return None;
        }
        let intact = || {
            let (counter, whole) = (array(transport, frame::counter_offset(tcp))?, self.whole()?);
            let sound = self.has_right_checksums(whole)?
                && PATTERN.starts_with(whole.get(stamp + signature::STAMP..)?);
            Signature::read(counter, *time).filter(|_| sound)
        };
        Some(intact().map_or(Verdict::Corrupt, Verdict::Intact))
    }

    /// Any payload can end in the constant, so a signature that fails its check is none.
    fn captured(&self) -> Option<Verdict> {
        let whole = self.whole()?;
        let trailer = &whole[signature::trailer_at(whole.len()).filter(|&at| at >= 8)?..];
        let signature = Signature::read(array(trailer, 0)?, array(trailer, COUNTER)?)
            .filter(|_| trailer[COUNTER + TIME..].starts_with(&signature::TRAILER_MAGIC))?;
        let is_sound = self.has_right_checksums(whole)?;
        Some(if is_sound { Verdict::Intact(signature) } else { Verdict::Corrupt })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::{Protocol, Stream};
    use crate::tunnel::{Tunnel, TunnelKind::*};

    /// A frame of each layout, with the offset of its own IP header.
    fn frames() -> impl Iterator<Item = (Vec<u8>, usize)> {
        let tunnels = [None, Some(Vxlan), Some(Geneve), Some(Gre), Some(GtpU), Some(IpInIp)];
        tunnels.into_iter().flat_map(|it| (0..16).map(move |bits| (it, bits))).map(
            |(tunnel, bits)| {
                let protocol = if bits & 4 != 0 { Protocol::Tcp } else { Protocol::Udp };
                let mut stream = Stream::new().ipv6(bits & 2 != 0).protocol(protocol).size(181);
                stream = if bits & 1 != 0 { stream.vlan(5, 0).outer_vlan(6) } else { stream };
                stream = if bits & 8 != 0 { stream.labels([16, 17]) } else { stream };
                let stream = tunnel.map(Tunnel::new).into_iter().fold(stream, Stream::tunnel);
                let mut frame = vec![0; 177];
                let places = stream.example().write(&mut frame, 0, 177);
                places.sign(
                    &mut frame,
                    Signature { stream: 9, sequence: 0, time: 10 }.counter().0,
                    10,
                );
                let network = layers(&frame).filter(|it| it.kind.is_ip()).last().unwrap().at;
                (frame, network)
            },
        )
    }

    #[test]
    fn no_flipped_bit_from_the_addresses_on_passes_as_intact() {
        for (frame, network) in frames() {
            let signature = Signature { stream: 9, sequence: 0, time: 10 };
            assert_eq!(inspect(&frame), Some(Verdict::Intact(signature)));
            let mut foreign = 0;
            for bit in (network + 12) * 8..frame.len() * 8 {
                let mut damaged = frame.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                let verdict = inspect(&damaged);
                assert!(!matches!(verdict, Some(Verdict::Intact(_))), "bit {bit}");
                foreign += usize::from(verdict.is_none());
            }
            assert_eq!(foreign, 8 * signature::MAGIC.len());
        }
    }

    #[test]
    fn no_cut_frame_passes_and_no_header_value_panics() {
        for (frame, network) in frames() {
            for len in 0..frame.len() {
                assert!(!matches!(inspect(&frame[..len]), Some(Verdict::Intact(_))), "{len}");
            }
            for (at, value) in (12..network + 12).flat_map(|at| (0..=255).map(move |it| (at, it))) {
                let mut damaged = frame.clone();
                damaged[at] = value;
                inspect(&damaged);
            }
        }
    }
}
