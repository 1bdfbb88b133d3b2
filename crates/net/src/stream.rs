//! A connection of any kind.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, join, split};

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

/// Many servers end TLS by just closing the connection, which common clients take as a clean end.
/// HTTP's own framing still shows a cut body.
pub(crate) fn allow_unannounced_end(tls: impl Stream + 'static) -> BoxStream {
    let (reader, writer) = split(tls);
    Box::new(join(Lenient(reader), writer))
}

struct Lenient<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Lenient<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(
            match ready!(Pin::new(&mut self.0).poll_read(context, buffer)) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                outcome => outcome,
            },
        )
    }
}
