//! The rules that bring traffic to the receive queues, and the hash that spreads it over them.

use std::ptr::NonNull;
use std::sync::Arc;

use super::QueueSetup;
use super::device::{Domain, raw_access_error};
use super::objects::{WorkQueue, create_raw_qp};
use super::sys::{self, created, destroy, extended_op};
use crate::{Error, Features, MacAddr, Receive, Result};

const LARGEST_TABLE: usize = 512;
const IPV4: u32 = sys::IBV_RX_HASH_SRC_IPV4 | sys::IBV_RX_HASH_DST_IPV4;
const IPV6: u32 = sys::IBV_RX_HASH_SRC_IPV6 | sys::IBV_RX_HASH_DST_IPV6;
const TCP: u32 = sys::IBV_RX_HASH_SRC_PORT_TCP | sys::IBV_RX_HASH_DST_PORT_TCP;
const UDP: u32 = sys::IBV_RX_HASH_SRC_PORT_UDP | sys::IBV_RX_HASH_DST_PORT_UDP;

/// One hash QP hashes one kind of traffic: its fields, ethertype, transport spec and priority.
const KINDS: [(u32, u16, u32, u16); 7] = [
    (IPV4, 0, 0, 2),
    (IPV4, 0x0800, 0, 1),
    (IPV6, 0x86dd, 0, 1),
    (IPV4 | TCP, 0x0800, sys::IBV_FLOW_SPEC_TCP, 0),
    (IPV4 | UDP, 0x0800, sys::IBV_FLOW_SPEC_UDP, 0),
    (IPV6 | TCP, 0x86dd, sys::IBV_FLOW_SPEC_TCP, 0),
    (IPV6 | UDP, 0x86dd, sys::IBV_FLOW_SPEC_UDP, 0),
];

#[repr(C)]
struct Flow(sys::ibv_flow_attr, sys::ibv_flow_spec_eth, sys::ibv_flow_spec_tcp_udp);

pub(crate) struct Steering {
    flows: Vec<NonNull<sys::ibv_flow>>,
    qps: Vec<NonNull<sys::ibv_qp>>,
    table: NonNull<sys::ibv_rwq_ind_table>,
    _queues: Vec<Arc<WorkQueue>>,
    domain: Arc<Domain>,
}

// SAFETY: the objects are used again only to destroy them.
unsafe impl Send for Steering {}
// SAFETY: as above.
unsafe impl Sync for Steering {}

impl Steering {
    pub fn new(setup: &QueueSetup<'_>, queues: Vec<Arc<WorkQueue>>, mac: MacAddr) -> Result<Self> {
        let (domain, context) = (setup.domain.clone(), setup.domain.context.raw());
        let size = if queues.len().is_power_of_two() { queues.len() } else { LARGEST_TABLE };
        let mut entries: Vec<_> = queues.iter().cycle().take(size).map(|wq| wq.raw()).collect();
        let mut attr = sys::ibv_rwq_ind_table_init_attr {
            log_ind_tbl_size: size.ilog2(),
            ind_tbl: entries.as_mut_ptr(),
            comp_mask: 0,
        };
        // SAFETY: the context and the WQs are alive.
        let table = unsafe {
            extended_op!(context, create_rwq_ind_table)
                .and_then(|op| created(op(context, &mut attr)))
        };
        let table = table.map_err(|error| Error::os("create an indirection table", &error))?;
        let hashed = queues.len() > 1 || setup.plan.features.contains(Features::RX_HASH);
        let mut steering =
            Self { flows: Vec::new(), qps: Vec::new(), table, _queues: queues, domain };
        let (any, group) = ([0; 6], [1, 0, 0, 0, 0, 0]);
        let whole = hashed && setup.config.receive != Receive::Copy;
        for (index, kind) in KINDS.into_iter().enumerate().take(if whole { KINDS.len() } else { 1 })
        {
            steering.add_qp(kind.0, setup.config.rss_key.unwrap_or_default().0)?;
            match setup.config.receive {
                Receive::All => steering.add_flow(kind, [any, any], false)?,
                Receive::Copy => steering.add_flow(kind, [any, any], true)?,
                Receive::Own => steering.add_flow(kind, [mac.0, [0xff; 6]], false)?,
                _ => {}
            }
            if index == 0 && setup.config.receive == Receive::Own {
                steering.add_flow(kind, [group, group], true)?;
            }
        }
        Ok(steering)
    }

    fn add_qp(&mut self, fields: u32, mut key: [u8; 40]) -> Result<()> {
        let mut attr = sys::ibv_qp_init_attr_ex {
            comp_mask: sys::IBV_QP_INIT_ATTR_IND_TABLE | sys::IBV_QP_INIT_ATTR_RX_HASH,
            rwq_ind_tbl: self.table.as_ptr(),
            rx_hash_conf: sys::ibv_rx_hash_conf {
                rx_hash_function: sys::IBV_RX_HASH_FUNC_TOEPLITZ as u8,
                rx_hash_key_len: key.len() as u8,
                rx_hash_key: key.as_mut_ptr(),
                rx_hash_fields_mask: fields.into(),
            },
            ..Default::default()
        };
        let qp = create_raw_qp(&self.domain, &mut attr);
        self.qps.push(qp.map_err(|error| raw_access_error("create a hash QP", &error))?);
        Ok(())
    }

    fn add_flow(
        &mut self,
        (_, ether_type, transport, priority): (u32, u16, u32, u16),
        [mac, mask]: [[u8; 6]; 2],
        copy: bool,
    ) -> Result<()> {
        let mut flow = Flow(Default::default(), Default::default(), Default::default());
        let unused = if transport == 0 { size_of_val(&flow.2) } else { 0 };
        (flow.0.size, flow.0.num_of_specs) =
            ((size_of::<Flow>() - unused) as u16, 1 + u8::from(transport != 0));
        (flow.0.priority, flow.0.port) = (priority, self.domain.context.port);
        flow.0.flags = sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP * u32::from(copy);
        (flow.1.type_, flow.1.size) = (sys::IBV_FLOW_SPEC_ETH, size_of_val(&flow.1) as u16);
        (flow.1.val.dst_mac, flow.1.mask.dst_mac) = (mac, mask);
        (flow.1.val.ether_type, flow.1.mask.ether_type) =
            (ether_type.to_be(), 0xffff * u16::from(ether_type != 0));
        (flow.2.type_, flow.2.size) = (transport, size_of_val(&flow.2) as u16);
        let (context, qp) = (self.domain.context.raw(), self.qps[self.qps.len() - 1].as_ptr());
        // SAFETY: the QP is alive, and the specs follow the attributes as their sizes say.
        let flow = unsafe {
            extended_op!(context, ibv_create_flow)
                .and_then(|op| created(op(qp, (&raw mut flow).cast())))
        };
        self.flows.push(flow.map_err(|error| raw_access_error("create a flow rule", &error))?);
        Ok(())
    }
}

impl Drop for Steering {
    fn drop(&mut self) {
        let (context, verbs) = (self.domain.context.raw(), self.domain.context.verbs);
        // SAFETY: each object is alive, and those that use it go first.
        unsafe {
            for flow in &self.flows {
                destroy(|| {
                    extended_op!(context, ibv_destroy_flow).map_or(0, |op| op(flow.as_ptr()))
                });
            }
            self.qps.iter().for_each(|qp| destroy(|| (verbs.ibv_destroy_qp)(qp.as_ptr())));
            destroy(|| {
                extended_op!(context, destroy_rwq_ind_table).map_or(0, |op| op(self.table.as_ptr()))
            });
        }
    }
}
