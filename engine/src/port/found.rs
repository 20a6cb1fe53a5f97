//! A port before it opens.

use ringport::{Medium, PortBuilder, PortOutline, PortProbe};

use crate::error::{Error, Result};

/// A port whose device exists.
#[derive(Debug)]
pub struct Found {
    /// How to open it.
    pub builder: PortBuilder,
    /// What it would be.
    pub probe: PortProbe,
}

impl Found {
    /// Finds the device, and changes nothing.
    pub fn probe(builder: PortBuilder, buffer_size: usize) -> ringport::Result<Self> {
        Ok(Self { probe: builder.probe(buffer_size)?, builder })
    }

    /// Asks a card for a send queue for each of so many `workers`, unless its queues were chosen, so
    /// that they need not share.
    pub(crate) fn give_each_a_send_queue(
        &mut self,
        workers: usize,
        outline: &PortOutline,
        buffer_size: usize,
    ) -> ringport::Result<()> {
        let PortProbe { rx_queues, tx_queues, kind, .. } = self.probe;
        let is_open = outline.tx_queues.is_none() && outline.classes.is_empty();
        if is_open && kind.medium == Medium::Card && tx_queues < workers {
            *self = Self::probe(self.builder.clone().queues(rx_queues, workers), buffer_size)?;
        }
        Ok(())
    }

    /// Why a program that takes all of a port's traffic, unless the spec says otherwise, must not.
    pub fn host_conflict(&self) -> Option<String> {
        let PortProbe { interface, host_addresses, receive_in_spec, .. } = &self.probe;
        let (interface, address) = interface.as_ref().zip(host_addresses.first())?;
        (!receive_in_spec).then(|| {
            format!(
                "{interface} has the address {address}, and taking all of its traffic would cut \
                 the host off, logins included"
            )
        })
    }

    /// Refuses a port that has a [`host_conflict`](Self::host_conflict).
    pub fn check_host_keeps_no_address(&self, spec: &str) -> Result<()> {
        let remedy = "add receive=own or receive=copy to the port, or receive=all if you mean it";
        let refuse = |conflict| Err(Error::config(format!("{spec}: {conflict}"), remedy));
        self.host_conflict().map_or(Ok(()), refuse)
    }
}

/// The node of the first card that has one.
pub fn numa_node(ports: &[Found]) -> Option<u32> {
    ports.iter().find_map(|port| port.probe.numa_node)
}
