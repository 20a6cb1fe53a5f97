//! The endpoint for Prometheus and for probes. It only reads, and closes after each answer.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::listener::{self, Client};
use super::{Answer, JobSender, metrics};
use crate::control::{Reply, Request};
use crate::failure::{Failure, Result};
use crate::output;

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let remedy = "choose a free port from 1024 up, on an address of this host";
        Failure::os_usage(&format!("serve metrics at {address}"), error, remedy)
    })
}

pub(super) fn serve(socket: TcpListener, sender: JobSender) -> Result<()> {
    let address = socket.local_addr().map_err(|error| Failure::os("serve metrics", error))?;
    output::note(format_args!("metrics at http://{address}/metrics"));
    let accept = move || socket.accept().map(|(stream, _)| stream);
    listener::spawn("metrics", accept, move |stream, head| converse(stream, head, &sender))
}

fn converse(mut stream: TcpStream, head: &[u8], sender: &JobSender) -> io::Result<()> {
    let text = String::from_utf8_lossy(head);
    let mut words = text.split_ascii_whitespace();
    let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (code, body) = match method {
        _ if !TcpStream::is_whole(head) => {
            ("400 Bad Request", "the request is cut short or too long\n".into())
        }
        "GET" | "HEAD" => page(target.split('?').next().unwrap_or_default(), sender),
        _ => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {code}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body },
    );
    stream.set_write_timeout(Some(listener::PATIENCE))?;
    stream.write_all(response.as_bytes())
}

fn page(path: &str, sender: &JobSender) -> (&'static str, String) {
    if !["/metrics", "/healthz", "/readyz"].contains(&path) {
        return ("404 Not Found", "there are /metrics, /healthz and /readyz\n".into());
    }
    let reply = sender.submit(Request::Status).next(listener::PATIENCE);
    let Some(Reply::Done(Answer::Status(status))) = reply else {
        return (UNAVAILABLE, "the forwarder is stopping, or does not answer\n".into());
    };
    if path == "/metrics" {
        return (OK, metrics::render(&status));
    }
    let stands_aside = status.routes.as_ref().is_some_and(|routes| routes.standing_aside.is_some());
    let workers = status.late_workers.iter();
    let workers = workers.map(|core| format!("the worker on core {core} does not answer\n"));
    let ports = status.ports.iter().filter(|_| path == "/readyz").filter_map(|port| {
        let trouble = match port {
            _ if !port.present && stands_aside => "it is left to the kernel",
            _ if !port.present => "the device is removed",
            _ if !port.report.link.state.up => "the link is down",
            _ if port.is_flapping => "the port fails again and again",
            _ => return None,
        };
        Some(format!("{}: {trouble}\n", port.report.name))
    });
    let troubles: String = workers.chain(ports).collect();
    if troubles.is_empty() { (OK, "ok\n".into()) } else { (UNAVAILABLE, troubles) }
}
