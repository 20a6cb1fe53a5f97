//! Counters of the frames that hit flow rules. They have ioctl methods and no classic command.

use super::ioctl::Attributes;
use super::{Call, Fields, Refusal};
use crate::card::Card;
use crate::card::objects::FlowCounters;
use crate::dma::Region;
use crate::faults::Occasion;
use libc::c_int;
use ringport_sim_protocol::fault::Capability;
use ringport_sim_protocol::report::Rule;

pub const OBJECT: u16 = 15;
const CREATE: u16 = 0;
const DESTROY: u16 = 1;
const READ: u16 = 2;

impl Card {
    pub(super) fn counters_method(
        &mut self,
        context: usize,
        method: u16,
        attributes: &Attributes,
    ) -> Result<(), c_int> {
        let port = self.contexts[context].port;
        let (handle_field, _) = attributes.find(0, false)?.ok_or(libc::EINVAL)?;
        if self.contexts[context].orphaned {
            return Err(libc::EIO);
        } else if !self.capabilities(port).has(Capability::Counters) {
            return Err(libc::EOPNOTSUPP);
        } else if method == CREATE {
            self.count_command(port, Occasion::Command)?;
            let handle =
                self.flow_counters.insert(FlowCounters { context, ..FlowCounters::default() });
            handle_field.write(8, &(handle as u64).to_ne_bytes());
            return Ok(());
        }
        let handle = u64::from_ne_bytes(handle_field.array(8)) as usize;
        let counters = self
            .flow_counters
            .get(handle)
            .filter(|counters| counters.context == context)
            .ok_or(libc::EINVAL)?;
        match method {
            DESTROY if counters.flows > 0 => {
                self.log.violation(
                    Rule::TeardownOrder,
                    "counters were destroyed before a rule that uses them".to_owned(),
                );
                Err(libc::EBUSY)
            }
            DESTROY => self
                .count_command(port, Occasion::Destroy)
                .map(|()| drop(self.flow_counters.remove(handle))),
            READ if counters.flows > 0 => {
                let (_, buffer) = attributes.find(1, true)?.ok_or(libc::EINVAL)?;
                let mut values = vec![0u64; buffer.len() / 8];
                for (total, index) in &counters.points {
                    *values.get_mut(*index).ok_or(libc::EINVAL)? += counters.totals[*total];
                }
                values
                    .iter()
                    .enumerate()
                    .for_each(|(index, value)| buffer.write(8 * index, &value.to_ne_bytes()));
                Ok(())
            }
            _ => Err(libc::EINVAL),
        }
    }

    /// Checks the counters of a new rule. The first rule that uses them says what they report.
    pub(super) fn describe_counters(
        &mut self,
        call: &Call<'_>,
        handle: usize,
    ) -> Result<(), Refusal> {
        let counters = self
            .flow_counters
            .get(handle)
            .filter(|counters| counters.context == call.context)
            .ok_or(libc::EINVAL)?;
        if counters.flows > 0 {
            return Ok(());
        }
        let count = call.driver.u32(16) as usize;
        let list =
            Region::pin(call.driver.u64(8), 8 * count).filter(|_| count > 0).ok_or(libc::EINVAL)?;
        let point =
            |entry: [u8; 8]| (Fields(&entry).u32(0) as usize, Fields(&entry).u32(4) as usize);
        let points: Vec<(usize, usize)> =
            (0..count).map(|index| point(list.array(8 * index))).collect();
        if points.iter().any(|(total, _)| *total > 1) {
            return Err(libc::EINVAL.into());
        }
        self.flow_counters[handle].points = points;
        Ok(())
    }
}
