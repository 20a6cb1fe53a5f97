//! The envelope of a command.
//!
//! The model serves one ioctl method, the one that wraps a classic command. libibverbs falls back
//! on it for every other method but those of counters, and it keeps `write` unhooked.

use super::{Call, Fields, Output, counters};
use crate::card::Card;
use crate::dma::Region;
use libc::c_int;

pub const REQUEST: u32 = 0xc018_1b01;
const HEADER: usize = 24;
const ATTRIBUTE: usize = 16;
const VALID_OUTPUT: u16 = 2;

mod id {
    pub const CORE_IN: u16 = 0;
    pub const CORE_OUT: u16 = 1;
    pub const COMMAND: u16 = 2;
    pub const DRIVER_IN: u16 = 0x1000;
    pub const DRIVER_OUT: u16 = 0x1001;
}

/// The attributes of a request, in the program's memory.
pub struct Attributes(Region);

impl Attributes {
    /// The attribute, and the memory that holds its value.
    pub fn find(&self, id: u16, is_output: bool) -> Result<Option<(Region, Region)>, c_int> {
        let mut all = (0..self.0.len()).step_by(ATTRIBUTE).map(|at| self.0.part(at, ATTRIBUTE));
        let Some(attribute) = all.find(|attribute| u16::from_ne_bytes(attribute.array(0)) == id)
        else {
            return Ok(None);
        };
        let length = usize::from(u16::from_ne_bytes(attribute.array(2)));
        let value = if length <= 8 && !is_output {
            attribute.part(8, length)
        } else {
            Region::pin(u64::from_ne_bytes(attribute.array(8)), length).ok_or(libc::EFAULT)?
        };
        Ok(Some((attribute, value)))
    }

    fn input(&self, id: u16) -> Result<Vec<u8>, c_int> {
        let mut bytes = Vec::new();
        if let Some((_, value)) = self.find(id, false)? {
            value.append_to(&mut bytes);
        }
        Ok(bytes)
    }
}

impl Card {
    pub fn ioctl(&mut self, fd: c_int, request: u64) -> Result<(), c_int> {
        let context = self.context_of(fd).ok_or(libc::EBADF)?;
        let header: [u8; 8] = Region::pin(request, HEADER).ok_or(libc::EFAULT)?.array(0);
        let (object, method, count) =
            (Fields(&header).u16(2), Fields(&header).u16(4), Fields(&header).u16(6));
        if (object, method) != (0, 0) && object != counters::OBJECT {
            return Err(libc::EPROTONOSUPPORT);
        }
        let attributes = Attributes(
            Region::pin(request + HEADER as u64, usize::from(count) * ATTRIBUTE)
                .ok_or(libc::EFAULT)?,
        );
        if object == counters::OBJECT {
            return self.counters_method(context, method, &attributes);
        }
        let (core, driver) = (attributes.input(id::CORE_IN)?, attributes.input(id::DRIVER_IN)?);
        let outputs =
            [attributes.find(id::CORE_OUT, true)?, attributes.find(id::DRIVER_OUT, true)?];
        if core.is_empty() {
            // This is how libibverbs probes for the method.
            return Err(libc::ENOSPC);
        }
        let [reply, driver_reply] =
            outputs.map(|output| Output(vec![0; output.map_or(0, |(_, value)| value.len())]));
        let port = self.contexts[context].port;
        let mut call = Call {
            context,
            port,
            core: Fields(&core),
            driver: Fields(&driver),
            reply,
            driver_reply,
        };
        self.command(Fields(&attributes.input(id::COMMAND)?).u32(0), &mut call)?;
        for (output, reply) in outputs.into_iter().zip([call.reply, call.driver_reply]) {
            if let Some((attribute, value)) = output {
                value.write(0, &reply.0);
                attribute.write(
                    4,
                    &(u16::from_ne_bytes(attribute.array(4)) | VALID_OUTPUT).to_ne_bytes(),
                );
            }
        }
        Ok(())
    }
}
