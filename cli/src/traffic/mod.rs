//! What the commands on the traffic library share: flags, opening ports, and wording.

pub mod baseline;
pub mod html;
pub mod intervals;
pub mod open;
pub mod profile;
pub mod settings;
pub mod setup;
pub mod solo;
pub mod supervisor;
pub mod text;
pub mod values;
pub mod verdict;
