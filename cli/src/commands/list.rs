//! `ringport list`: the RDMA ports that the kernel shows.

use ringport::{RdmaDevice, rdma_devices};
use serde::Serialize;

use crate::failure::Result;
use crate::output;
use crate::report::JSON_VERSION;

#[derive(clap::Args)]
pub struct Settings {
    /// Print a line of JSON in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    version: u32,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    spec: String,
    name: String,
    port: u8,
    interface: Option<String>,
    pci_address: Option<String>,
    model: Option<&'static str>,
    firmware: Option<String>,
    virtual_function: bool,
    ethernet: bool,
    numa_node: Option<u32>,
    mac: Option<String>,
    mtu: Option<usize>,
    link: Link,
}

#[derive(Serialize)]
struct Link {
    up: bool,
    bits_per_second: Option<u64>,
}

impl From<RdmaDevice> for Device {
    fn from(device: RdmaDevice) -> Self {
        let RdmaDevice { name, port, link, .. } = device;
        Self {
            spec: if port == 1 {
                format!("rdma:{name}")
            } else {
                format!("rdma:{name},port={port}")
            },
            name,
            port,
            interface: device.interface,
            pci_address: device.pci_address,
            model: device.model,
            firmware: device.firmware,
            virtual_function: device.virtual_function,
            ethernet: device.ethernet,
            numa_node: device.numa_node,
            mac: device.mac.map(|mac| mac.to_string()),
            mtu: device.mtu,
            link: Link { up: link.up, bits_per_second: link.speed.map(|speed| speed.0) },
        }
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn row(device: &Device) -> Vec<String> {
    let link = match device.link {
        _ if !device.ethernet => "InfiniBand: not usable".into(),
        Link { up: false, .. } => "down".into(),
        Link { bits_per_second: None, .. } => "up".into(),
        Link { bits_per_second: Some(speed), .. } => format!("up, {}", ringport::BitRate(speed)),
    };
    vec![
        device.spec.clone(),
        cell(device.interface.as_ref()),
        cell(device.pci_address.as_ref()),
        cell(device.model),
        cell(device.mac.as_ref()),
        cell(device.mtu),
        cell(device.numa_node),
        link,
    ]
}

pub fn run(settings: &Settings) -> Result<()> {
    let devices: Vec<Device> = rdma_devices().into_iter().map(Device::from).collect();
    if settings.json {
        return output::print_json(&Listing { version: JSON_VERSION, devices });
    }
    if devices.is_empty() {
        output::note(
            "There is no RDMA device. For a ConnectX, load its driver with `modprobe mlx5_ib`; \
             without a card, try `ringport-sim -- ringport list`.",
        );
        return Ok(());
    }
    let heads = ["PORT", "INTERFACE", "PCI", "CARD", "MAC", "MTU", "NODE", "LINK"];
    let mut rows = vec![heads.map(String::from).to_vec()];
    rows.extend(devices.iter().map(row));
    output::print(output::table(&rows, heads.len()))
}
