//! One port over a whole run, through which its device may go and come back.

pub mod book;
pub mod found;
pub mod link_loss;
pub mod outage;
pub mod recovery;
pub mod reopen;
#[cfg(test)]
mod reopen_test;
pub mod rules;
pub mod slot;
