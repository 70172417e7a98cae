//! Files as users have them: a model's own, what a failed download leaves, and writing one whole or not at all.

mod download;
mod folders;
mod model;
mod reader;
mod write;

pub use download::failed_download;
pub(crate) use download::start_of;
pub(crate) use folders::check_location;
pub use model::{Imported, ModelFiles};
pub(crate) use reader::Reader;
pub use write::write_whole;
