//! The commands that show what sandboxes have done. They ask a daemon if one runs, and else read the home.

mod chart;
pub mod explain;
pub mod locate;
pub mod logs;
pub mod ps;
mod table;
