//! Failures that the operator injects into outbound connections.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::relay::close_gently;

/// Asked once for each connection that the policy allows, with its host and port. The host is the
/// name that the container used, in lower case, or else the address.
pub type ConnectionFaults = Arc<dyn Fn(&str, u16) -> Option<ConnectionFault> + Send + Sync>;

pub enum ConnectionFault {
    /// The connection is reset, as when the server is down.
    Refuse,
    /// Nothing is carried until this is ready.
    Delay(BoxFuture<'static, ()>),
    /// The connection ends once the container has been sent this many bytes.
    CutAfter(u64),
}

/// A container's connection that takes only so many bytes.
pub(crate) struct CutStream {
    pub stream: TcpStream,
    pub bytes_left: u64,
}

impl AsyncRead for CutStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for CutStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // A reset would discard the bytes that are still queued.
        close_gently(&self.stream);
        if self.bytes_left == 0 {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let allowed = &bytes[..self.bytes_left.min(bytes.len() as u64) as usize];
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, allowed))?;
        self.bytes_left -= written as u64;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
