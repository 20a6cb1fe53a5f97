//! The numbered flows that a stream's fields span.

use std::net::IpAddr;
use std::ops::Index;

use crate::values::{Field, Values, draw};

/// Every [`Field`] but the size.
pub const FIELDS: usize = Field::Size as usize;

/// A value for each field. Addresses are numbers, of which IPv4 uses the low 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow([u128; FIELDS]);

impl Index<Field> for Flow {
    type Output = u128;

    fn index(&self, field: Field) -> &u128 {
        &self.0[field as usize]
    }
}

impl Flow {
    /// The source port in the upper half, as in a header.
    pub fn ports(&self) -> u32 {
        (self[Field::SourcePort] << 16 | self[Field::DestinationPort]) as u32
    }
}

/// Flows that differ by the same amount in one field.
pub struct Stretch {
    pub first: Flow,
    pub step: Flow,
    pub len: u64,
}

/// The first `count` combinations of the fields' values, round and round.
#[derive(Clone, Debug)]
pub struct Flows {
    pub fields: [Values; FIELDS],
    pub count: u64,
    pub seed: u64,
    /// Whether sources and destinations have changed places.
    pub is_mirrored: bool,
}

impl Index<Field> for Flows {
    type Output = Values;

    fn index(&self, field: Field) -> &Values {
        &self.fields[field as usize]
    }
}

impl Flows {
    pub fn combinations(&self) -> u64 {
        self.fields.iter().map(Values::count).fold(1, u64::saturating_mul)
    }

    /// How many of them can differ.
    pub fn distinct(&self) -> u64 {
        self.count.min(self.combinations())
    }

    pub fn varies(&self, field: Field) -> bool {
        self[field].count() > 1
    }

    pub fn is_random(&self) -> bool {
        self.fields.iter().any(|values| values.is_random && values.count() > 1)
    }

    /// Whether `address` is one of several sources or destinations.
    pub fn could_skip(&self, address: IpAddr) -> bool {
        let holds = |field| self[field].ranges().any(|range| range.contains(address));
        [Field::Source, Field::Destination].into_iter().any(|it| self.varies(it) && holds(it))
    }

    pub fn skip(&mut self, address: IpAddr) {
        for field in [Field::Source, Field::Destination].map(|field| field as usize) {
            self.fields[field] = std::mem::take(&mut self.fields[field]).without(address);
        }
        if !self.is_random() {
            self.count = self.distinct();
        }
    }

    /// A flow for each destination.
    pub fn to_each_destination(&self) -> Self {
        let field = if self.is_mirrored { Field::Source } else { Field::Destination };
        let mut fields = self.fields.clone();
        for (index, values) in fields.iter_mut().enumerate() {
            values.is_random = false;
            if index != field as usize {
                *values = values.first();
            }
        }
        Self { fields, count: self[field].count().min(self.count), ..*self }
    }

    fn oriented(&self, mut flow: [u128; FIELDS]) -> Flow {
        if self.is_mirrored {
            flow.swap(Field::Source as usize, Field::Destination as usize);
            flow.swap(Field::SourcePort as usize, Field::DestinationPort as usize);
        }
        Flow(flow)
    }

    /// Gives the flow of each index. The destination changes fastest, so the first few flows show a
    /// router every neighbour.
    #[inline(always)]
    pub fn by_index(&self) -> impl Fn(u64) -> Flow {
        let first = self.fields.each_ref().map(|values| values.nth(0).0);
        let varying = (0..FIELDS)
            .filter(|&it| self.fields[it].count() > 1)
            .fold(0u8, |bits, it| bits | 1 << it);
        #[inline(always)]
        move |index| {
            let (mut flow, mut rest, mut left) = (first, index, varying);
            while let Some(values) = self.fields.get(left.trailing_zeros() as usize) {
                let (field, count) = (left.trailing_zeros() as usize, values.count());
                let digit = if values.is_random {
                    draw(self.seed, field, index, count)
                } else {
                    rest % count
                };
                rest = if values.is_random { rest } else { rest / count };
                (flow[field], left) = (values.nth(digit).0, left & (left - 1));
            }
            self.oriented(flow)
        }
    }

    pub fn nth(&self, index: u64) -> Flow {
        self.by_index()(index)
    }

    /// Flows `index`, `index + stride` and so on, until the fastest field's range or the flows end.
    /// No field may be random.
    pub fn stretch(&self, index: u64, stride: u64) -> Stretch {
        let fastest = self.fields.iter().position(|values| values.count() > 1).unwrap_or(0);
        let (values, mut step) = (&self.fields[fastest], [0; FIELDS]);
        step[fastest] = stride.into();
        let left = values.nth(index % values.count()).1.min(self.count - index);
        Stretch { first: self.nth(index), step: self.oriented(step), len: left.div_ceil(stride) }
    }
}
