//! All the frames of one stream in one direction.

use std::collections::BTreeMap;

use ringport::MacAddr;

use crate::captured::Signed;
use crate::flows::Flows;
use crate::frame::{LONGEST_HEAD, Places, Template};
use crate::layers::{Layer, layers};
use crate::rate::{SHORTEST_FRAME, wire_bits};
use crate::recognise;
use crate::seal::{reflect, set_dscp, set_entropy};
use crate::signature::{self, Signature};
use crate::sizes::{LARGEST, gcd};
use crate::values::Field;

/// One queue's part of a stream: it sends packets `index`, `index + of`, and so on.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub index: u64,
    pub of: u64,
}

impl Share {
    #[cfg(test)]
    pub const WHOLE: Self = Self { index: 0, of: 1 };

    pub fn part_of(self, total: u64) -> u64 {
        total / self.of + u64::from(self.index < total % self.of)
    }
}

/// The frames that came out of the device, by the numbers of the flows that went in.
pub type Arrivals = BTreeMap<u64, Vec<u8>>;

#[allow(clippy::large_enum_variant, reason = "a stream has one, and nearly always the first")]
pub enum Content {
    Made(Template, Flows),
    /// A head for each flow, all of the template's shape.
    Learnt(Template, Vec<Vec<u8>>),
    Captured(Vec<Signed>),
}

pub struct Traffic {
    pub content: Content,
    /// Without the FCS, in the order of sending.
    pub lengths: Vec<usize>,
}

impl Traffic {
    pub fn captured(frames: Vec<Signed>) -> Self {
        let lengths = frames.iter().map(|frame| frame.bytes.len()).collect();
        Self { content: Content::Captured(frames), lengths }
    }

    /// The packets after which the flows repeat.
    pub fn cycle(&self) -> u64 {
        match &self.content {
            Content::Made(_, flows) => flows.count,
            Content::Learnt(_, heads) => heads.len() as u64,
            Content::Captured(frames) => frames.len() as u64,
        }
    }

    pub fn flows(&self) -> u64 {
        if let Content::Made(_, flows) = &self.content { flows.distinct() } else { self.cycle() }
    }

    pub fn template(&self) -> Option<&Template> {
        match &self.content {
            Content::Made(template, _) | Content::Learnt(template, _) => Some(template),
            Content::Captured(_) => None,
        }
    }

    pub fn mean_wire_bits(&self) -> f64 {
        mean_wire_bits(&self.lengths)
    }

    /// Each queue goes through all the sizes, but through only its own frames of a capture.
    pub fn lengths_of(&self, share: Share) -> Vec<usize> {
        let (Content::Captured(_), count) = (&self.content, self.cycle()) else {
            return self.lengths.clone();
        };
        let own = (0..count / gcd(count, share.of)).map(|it| (share.index + it * share.of) % count);
        own.map(|index| self.lengths[index as usize]).collect()
    }

    /// Fills `out` with the start of the frame of `len` bytes in the flow of this `index`. It must
    /// have room for a template's head, or for all of a captured frame.
    pub fn write(&self, out: &mut [u8], index: u64, len: usize) -> Places {
        let template = match &self.content {
            Content::Captured(frames) => {
                let frame = &frames[index as usize];
                out[..len].copy_from_slice(&frame.bytes);
                return frame.places;
            }
            Content::Made(template, flows) => {
                out[..template.head.len()].copy_from_slice(&template.head);
                template.set_flow(out, flows, index);
                template
            }
            Content::Learnt(template, heads) => {
                out[..template.head.len()].copy_from_slice(&heads[index as usize]);
                template
            }
        };
        template.finish(out, len);
        Places::after(template.transport())
    }

    /// The least length of a frame, or that of a captured one.
    fn shortest(&self, index: u64) -> usize {
        let head = self.template().map(|template| template.head.len().max(SHORTEST_FRAME));
        head.unwrap_or_else(|| self.lengths[index as usize])
    }

    pub fn short_frame(&self, index: u64) -> (Vec<u8>, Places) {
        let mut frame = vec![0; self.shortest(index)];
        let places = self.write(&mut frame, index, self.shortest(index));
        (frame, places)
    }

    /// The same flows in the shortest frames. With `per_destination`, one flow to each is enough.
    pub fn into_probes(mut self, per_destination: bool) -> Self {
        if let Content::Made(_, flows) = &mut self.content
            && per_destination
        {
            *flows = flows.to_each_destination();
        }
        if self.template().is_some() {
            self.lengths = vec![self.shortest(0)];
        }
        self
    }

    /// What the first `count` flows would be like at the far end of a cable.
    pub fn unchanged(&self, count: u64) -> Arrivals {
        let counter = Signature { stream: 0, sequence: 0, time: 0 }.counter().0;
        let signed = |index| {
            let (mut frame, places) = self.short_frame(index);
            places.sign(&mut frame, counter, 0);
            (index, frame)
        };
        (0..count.min(self.cycle())).map(signed).collect()
    }

    /// The answers of the port at `own` to the flows that arrived: each has the headers that it came
    /// with, turned round, and the IP packet's size. `None` if nothing usable arrived.
    pub fn reversed(&self, arrivals: &Arrivals, own: MacAddr) -> Option<Self> {
        let mut answers = arrivals.iter().filter_map(|(&index, frame)| {
            let transport = recognise::search(frame)?.1;
            let layers = Vec::from_iter(layers(frame).take_while(|it| it.at <= transport.at));
            let mut bytes = frame.get(..layers[layers.len() - 2].end(frame))?.to_vec();
            reflect(&mut bytes, &layers, own);
            Some((index, bytes, layers))
        });
        let Content::Made(forward, flows) = &self.content else {
            let frames = Vec::from_iter(answers.map(|(_, bytes, it)| Signed::new(bytes, &it)));
            return (!frames.is_empty()).then(|| Self::captured(frames));
        };
        let head_of = |(index, mut head, layers): (u64, Vec<u8>, Vec<Layer>)| {
            let places = Places::after(layers[layers.len() - 1]);
            head.resize(places.stamp + signature::STAMP, 0);
            places.sign(&mut head, 0, 0);
            set_dscp(&mut head, &layers, flows.nth(index)[Field::Dscp] as u8);
            set_entropy(&mut head, &layers);
            (index, head, layers)
        };
        let (index, head, shape) = head_of(answers.next()?);
        let others = answers.filter(|it| it.2 == shape).map(head_of).map(|it| (it.0, it.1));
        let (indexes, heads): (Vec<_>, Vec<_>) =
            [(index, head.clone())].into_iter().chain(others).unzip();
        let len = Some(head.len()).filter(|&len| len <= LONGEST_HEAD)?;
        let template = Template { head, layers: shape, implied_mac: None };
        let lengths = self.lengths.iter().map(|it| it - forward.head.len() + len);
        let lengths = Vec::from_iter(lengths.map(|it| it.clamp(SHORTEST_FRAME, LARGEST - 1)));

        let mirrored =
            Content::Made(template.clone(), Flows { is_mirrored: true, ..flows.clone() });
        let mirrored = Self { content: mirrored, lengths: lengths.clone() };
        let learnt = Self { content: Content::Learnt(template, heads), lengths };
        // If the device changed no flow, then those that were not tried can be answered too.
        let is_unchanged = !flows.varies(Field::Vlan)
            && !flows.varies(Field::TunnelId)
            && (0..)
                .zip(indexes)
                .all(|(at, it)| learnt.short_frame(at) == mirrored.short_frame(it));
        Some(if is_unchanged { mirrored } else { learnt })
    }
}

pub fn mean_wire_bits(lengths: &[usize]) -> f64 {
    lengths.iter().map(|&len| wire_bits(len)).sum::<u64>() as f64 / lengths.len() as f64
}
