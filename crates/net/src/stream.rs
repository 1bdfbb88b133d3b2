//! A connection of any kind.

use std::io::Cursor;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, join, split};

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) type BoxStream = Box<dyn Stream>;

/// Puts `bytes` back in front of what is still to be read from `stream`.
pub(crate) fn unread(bytes: Vec<u8>, stream: BoxStream) -> BoxStream {
    if bytes.is_empty() {
        return stream;
    }
    let (reader, writer) = split(stream);
    Box::new(join(Cursor::new(bytes).chain(reader), writer))
}
