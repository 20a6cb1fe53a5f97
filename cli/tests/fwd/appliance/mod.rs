//! `fwd` as a service: its file, its control socket and its metrics.

mod broker;
mod config;
mod control;
mod health;
mod physical;
mod rules;
mod service;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::RINGPORT;
use crate::run::{Forwarder, words};
use ringport_testing::netns::PATIENCE;

const SOURCE: &str = "--wire source --feed 0 --flows 4";
const MODEL_PORTS: &str = "
[[port]]
name = 'wan'
spec = 'rdma:mlx5_0'
[[port]]
name = 'lan'
spec = 'rdma:mlx5_1'
";

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, err)
}

/// A forwarder that runs from a file, with a control socket and metrics.
pub struct Appliance {
    pub forwarder: Forwarder,
    folder: TempDir,
    address: String,
}

fn write_file(folder: &TempDir, body: &str) {
    let head = "version = 1\nmetrics = 0\npool.huge-pages = 'off'\n";
    fs::write(folder.path().join("ringport.toml"), format!("{head}{body}")).unwrap();
}

impl Appliance {
    fn start(model: Option<&str>, body: &str) -> Self {
        Self::start_with(model, body, &[])
    }

    fn start_with(model: Option<&str>, body: &str, variables: &[(&str, &str)]) -> Self {
        Self::launch(model, body, variables, "--duration 5m")
    }

    pub fn launch(
        model: Option<&str>,
        body: &str,
        variables: &[(&str, &str)],
        flags: &str,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        write_file(&folder, body);
        let path = folder.path().to_str().unwrap();
        let variables = [variables, &[("RUNTIME_DIRECTORY", path)]].concat();
        let arguments = format!("--config {path}/ringport.toml {flags}");
        let forwarder = Forwarder::start_with(model, &arguments, &variables);
        forwarder.process.await_message("/metrics", 1);
        let log = forwarder.process.read("err");
        let address = log.split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned();
        Self { forwarder, folder, address }
    }

    /// Replaces the file, and has it loaded.
    #[track_caller]
    pub fn reload(&self, body: &str) -> String {
        write_file(&self.folder, body);
        self.ctl("reload")
    }

    pub fn status(&self) -> Value {
        self.ask("\"status\"")["done"].take()
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("ringport.toml")
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("control.sock")
    }

    fn run(&self, line: &str) -> (i32, String, String) {
        let mut command = Command::new(RINGPORT);
        command.args(words(line)).arg("--control").arg(self.socket());
        outcome(command.current_dir(&self.folder))
    }

    #[track_caller]
    fn ctl(&self, line: &str) -> String {
        let (status, out, err) = self.run(&format!("ctl {line}"));
        assert_eq!(status, 0, "{line}: {err}");
        out
    }

    #[track_caller]
    fn ctl_fails(&self, line: &str, expected: i32, words: &str) {
        let (status, _, err) = self.run(&format!("ctl {line}"));
        assert!(status == expected && err.contains(words), "{line}: {status}: {err}");
    }

    fn send(&self, request: impl ToString) -> UnixStream {
        let mut stream = UnixStream::connect(self.socket()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all((request.to_string() + "\n").as_bytes()).unwrap();
        stream
    }

    fn ask(&self, request: impl ToString) -> Value {
        let replies = serde_json::Deserializer::from_reader(self.send(request));
        replies.into_iter().next().unwrap().unwrap()
    }

    /// The status code and the body.
    fn http(&self, request: &str) -> (u16, String) {
        let (mut stream, mut response) =
            (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("{request} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[track_caller]
    fn metric(&self, series: &str) -> u64 {
        let (page, start) = (self.http("GET /metrics").1, format!("ringport_{series} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
    }

    fn received(&self) -> u64 {
        self.metric("port_receive_packets_total{port=\"wan\"}")
    }
}
