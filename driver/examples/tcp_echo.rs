//! A TCP echo server on port 7, on smoltcp. It serves COUNT connections, one after another.
//!
//!     cargo run --features smoltcp --example tcp_echo -- rdma:mlx5_0 198.18.0.2/24 1

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use ringport::{Pool, Port, SmoltcpDevice};
use rustix::event::{PollFd, PollFlags, poll};
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

const ECHO: u16 = 7;
const WINDOW: usize = 256 << 10;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Sends back what has arrived, as far as there is room, and returns how many bytes.
fn echo(socket: &mut Socket<'_>, bytes: &mut [u8]) -> usize {
    let room = socket.send_capacity() - socket.send_queue();
    let count = socket.recv_slice(&mut bytes[..room]).unwrap_or(0);
    let sent = socket.send_slice(&bytes[..count]).unwrap_or(0);
    if socket.state() == State::CloseWait && !socket.can_recv() {
        socket.close();
    }
    sent
}

/// Sleeps until a frame arrives or the stack's next timer is due, and for a second at most.
fn wait(device: &mut SmoltcpDevice, timer: Option<Duration>) -> Result<()> {
    let timeout = timer.unwrap_or(Duration::MAX).min(Duration::from_secs(1));
    if !timeout.is_zero()
        && device.arm()?
        && let Some(wake) = device.wake_fd()
    {
        // Waking early, as on a signal, does no harm.
        let _ = poll(&mut [PollFd::new(&wake, PollFlags::IN)], Some(&timeout.try_into()?));
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [spec, address, count] = &arguments[..] else {
        return Err("usage: tcp_echo PORT ADDRESS/PREFIX COUNT".into());
    };
    let address: IpCidr = address.parse().map_err(|()| "write the address like 198.18.0.2/24")?;

    let pool = Pool::builder(8192).build()?;
    let (port, mut queues) = Port::builder(spec).queues(1, 1).open(&pool)?;
    port.info().warnings.iter().for_each(|warning| eprintln!("{warning}"));
    let _cache = pool.thread_cache();
    let mut device = SmoltcpDevice::new(&port, &pool, queues.rx.remove(0), queues.tx.remove(0));

    let mac = port.info().mac.ok_or("the port has no address; give it one with mac=")?;
    let mut config = Config::new(EthernetAddress(mac.0).into());
    config.random_seed = RandomState::new().hash_one(());
    let mut interface = Interface::new(config, &mut device, Instant::now());
    interface.update_ip_addrs(|addresses| addresses.extend([address]));
    let mut sockets = SocketSet::new(Vec::new());
    let buffer = || SocketBuffer::new(vec![0; WINDOW]);
    let handle = sockets.add(Socket::new(buffer(), buffer()));

    let mut bytes = vec![0; WINDOW];
    for _ in 0..count.parse::<u64>()? {
        sockets.get_mut::<Socket>(handle).listen(ECHO)?;
        println!("listening on {} port {ECHO}", address.address());
        let mut echoed = 0;
        while sockets.get::<Socket>(handle).is_open() {
            wait(&mut device, interface.poll_delay(Instant::now(), &sockets).map(Into::into))?;
            interface.poll(Instant::now(), &mut device, &mut sockets);
            device.flush()?;
            echoed += echo(sockets.get_mut(handle), &mut bytes);
        }
        println!("echoed {echoed} bytes, dropped {} frames", port.stats().drops().total());
    }
    device.into_queues().1.drain(Duration::from_secs(5))?;
    Ok(())
}
