//! The endpoint for Prometheus and for probes. It only reads, and closes after each answer.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use super::{Answer, Desk, listener, metrics};
use crate::control::Request;
use crate::failure::{Failure, Result};
use crate::output;

const LONGEST_HEAD: usize = 16 << 10;
const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let remedy = "choose a free port from 1024 up, on an address of this host";
        Failure::usage(format!("cannot serve metrics at {address}: {error}"), remedy)
    })
}

pub(super) fn serve(socket: TcpListener, desk: Desk) -> Result<()> {
    let address = socket.local_addr().map_err(|error| Failure::os("serve metrics", error))?;
    output::note(format_args!("metrics at http://{address}/metrics"));
    let accept = move || socket.accept().map(|(stream, _)| stream);
    listener::spawn("metrics", accept, move |stream| converse(stream, &desk))
}

fn converse(mut stream: TcpStream, desk: &Desk) -> io::Result<()> {
    let is_whole =
        |head: &[u8]| head.windows(3).any(|three| three == b"\n\r\n") || head.ends_with(b"\n\n");
    let head = listener::read_request(&mut stream, LONGEST_HEAD, is_whole)?;
    let text = String::from_utf8_lossy(&head);
    let mut words = text.split_ascii_whitespace();
    let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (code, body) = match method {
        _ if !is_whole(&head) => {
            ("400 Bad Request", "the request is cut short or too long\n".into())
        }
        "GET" | "HEAD" => page(target.split('?').next().unwrap_or_default(), desk),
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

fn page(path: &str, desk: &Desk) -> (&'static str, String) {
    if !["/metrics", "/healthz", "/readyz"].contains(&path) {
        return ("404 Not Found", "there are /metrics, /healthz and /readyz\n".into());
    }
    let start = Instant::now();
    let answer = desk.ask(Request::Status, || start.elapsed() < listener::PATIENCE);
    let Ok(Answer::Status(status)) = answer else {
        return (UNAVAILABLE, "a worker or the main thread does not answer\n".into());
    };
    let troubles = status.ports.iter().filter_map(|port| match port.present {
        false => Some(format!("{}: the device is removed\n", port.report.name)),
        true => (!port.report.link.state.up)
            .then(|| format!("{}: the link is down\n", port.report.name)),
    });
    let troubles: String = troubles.collect();
    match path {
        "/metrics" => (OK, metrics::render(&status)),
        "/readyz" if !troubles.is_empty() => (UNAVAILABLE, troubles),
        _ => (OK, "ok\n".into()),
    }
}
