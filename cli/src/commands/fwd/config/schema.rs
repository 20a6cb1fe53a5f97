//! The file's keys, which are public for good.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use crate::document::{Format, Text};

type List<T> = Option<Spanned<Vec<T>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct File {
    pub version: Option<Text>,
    pub cores: List<String>,
    pub workers: Option<Text>,
    pub queues: Option<Text>,
    pub burst: Option<Text>,
    pub mac: Option<Text>,
    pub idle: Option<Text>,
    pub wake_delay: Option<Text>,
    pub reconnect_timeout: Option<Text>,
    pub interval: Option<Text>,
    pub control: Option<Text>,
    pub metrics: Option<Text>,
    #[serde(default)]
    pub rules: Vec<Text>,
    pub pairs: List<Spanned<Vec<Text>>>,
    pub propagate_link_loss: Option<Spanned<bool>>,
    #[serde(default)]
    pub sets: BTreeMap<String, Text>,
    pub route: Option<Route>,
    pub pool: Option<Pool>,
    #[serde(default)]
    pub port: Vec<Spanned<Port>>,
}

impl Format for File {
    const VERSION: &str = "1";

    fn list_depth(table: &str, key: &str) -> usize {
        match key {
            _ if table == "sets" => 0,
            "pairs" => 2,
            "cores" | "rules" | "port" | "class" | "dscp" | "pcp" | "bypass" => 1,
            _ => 0,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "[pool]")]
pub struct Pool {
    pub buffers: Option<Text>,
    pub buffer_size: Option<Text>,
    pub huge_pages: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "[[port]]")]
pub struct Port {
    pub name: Option<Text>,
    pub spec: Option<Text>,
    pub queues: Option<Text>,
    pub next_hop: Option<Text>,
    #[serde(default)]
    pub rules: Vec<Text>,
    #[serde(default)]
    pub class: Vec<Spanned<Class>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "[[port.class]]")]
pub struct Class {
    pub name: Option<Text>,
    pub dscp: List<String>,
    pub pcp: List<String>,
    pub queues: Option<Text>,
    pub rate: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "[route]")]
pub struct Route {
    pub host_rate: Option<Text>,
    pub exception_rate: Option<Text>,
    #[serde(default)]
    pub bypass: Vec<Text>,
}
