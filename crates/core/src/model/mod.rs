//! Plain values, which every service uses. Nothing here does I/O or reads a clock.

mod definition;
mod ending;
mod lifecycle;
mod process;
mod status;

pub use self::definition::{CORES, Definition, LIFETIME_SECONDS, Labels, Parent, Resources, Role};
pub use self::ending::{Ending, Reason};
pub(crate) use self::lifecycle::{Event, Lifecycle};
pub use self::process::{Outcome, Source, Stream, is_filesystem_call};
pub use self::status::{Phase, Status};
