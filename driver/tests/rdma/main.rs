//! The rdma back end on the model of a ConnectX, through the real libibverbs and libmlx5.

mod chains;
mod limits;
mod offloads;
mod recovery;
mod rig;
mod sleep;
mod state;
mod sweeps;
mod teardown;
