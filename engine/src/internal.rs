//! What the `ringport` command's other subcommands share with the engine. None of it is public: it
//! may change in any release.

pub use crate::broker::program::find_port;
pub use crate::datapath::edit::no_address;
pub use crate::host::cores::{self, CoreList};
pub use crate::host::sizing::PoolSizing;
pub use crate::host::threads::{self, Task};
pub use crate::port::found::{Found, numa_node};
pub use crate::port::slot::Slot;
pub use crate::settings::{
    DEFAULT_BURST, DEFAULT_WAKE_DELAY, LARGEST_BURST, LONGEST_WAKE_DELAY, MOST_PORTS, Pairs,
    default_name, ports_named,
};
pub use ringport::forwarding::Reader;
