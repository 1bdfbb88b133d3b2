//! Carries bytes between two TCP connections as if they were one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use parking_lot::Mutex;
use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::coop::consume_budget;

/// A read that fills this marks a bulk transfer, which is worth a pipe.
const BUFFER_BYTES: usize = 16 << 10;
const PIPE_BYTES: usize = 512 << 10;
/// Pipes draw on an allowance per user, which the sandboxes' own pipes share.
const MAX_PIPES: usize = 16;
/// Short enough to keep a half-closed connection in the sandbox's NAT table, which allows it 60 s.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// Sets a socket, or a listener's future sockets, up for [`relay`]. Until the relay ends cleanly,
/// closing it sends a reset: a cut connection must not look like a complete one.
pub(crate) fn prepare(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE)?;
    Ok(sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?)
}

/// Makes closing `stream` deliver what was written, and end it cleanly.
pub(crate) fn close_gently(stream: &TcpStream) {
    // It fails only on a descriptor that is no socket.
    let _ = sockopt::set_socket_linger(stream, None);
}

enum Failure {
    Read,
    Write,
}

/// Returns when both directions have ended, or one side is gone.
pub(crate) async fn relay(left: &TcpStream, right: &TcpStream, pipes: &Pipes) {
    let (rightward, leftward) = (
        pin!(pump(left, right, pipes)),
        pin!(pump(right, left, pipes)),
    );
    let (first, source, rest) = match select(rightward, leftward).await {
        Either::Left((first, rest)) => (first, left, rest),
        Either::Right((first, rest)) => (first, right, rest),
    };
    match first {
        Err(Failure::Read) => {}
        // The side that takes no more may have answered first, as with an upload that it refuses.
        Err(Failure::Write) => drop(rest.await),
        Ok(()) => {
            let second = tokio::select! {
                second = rest => second,
                _ = source.ready(Interest::ERROR) => Err(Failure::Write),
            };
            if !matches!(second, Err(Failure::Read)) {
                close_gently(left);
                close_gently(right);
            }
        }
    }
}

async fn pump(from: &TcpStream, to: &TcpStream, pipes: &Pipes) -> Result<(), Failure> {
    loop {
        consume_budget().await;
        from.readable().await.map_err(|_| Failure::Read)?;
        // Made only now, so that an idle connection holds no buffer.
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        match from.try_read_buf(&mut buffer) {
            Ok(0) => return shutdown(to, Shutdown::Write).map_err(|_| Failure::Write),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(_) => return Err(Failure::Read),
        }
        write(to, buffer.len(), |sent| to.try_write(&buffer[sent..])).await?;
        if buffer.len() == BUFFER_BYTES
            && let Some(pipe) = pipes.take()
        {
            splice_queued(from, to, &pipe).await?;
            pipes.put_back(pipe);
        }
    }
}

/// Moves bytes without copying them while `from` has any. What stopped it is for the next plain
/// read to find out: `splice` also stops at urgent data.
async fn splice_queued(from: &TcpStream, to: &TcpStream, pipe: &Pipe) -> Result<(), Failure> {
    let flags = SpliceFlags::NONBLOCK;
    loop {
        consume_budget().await;
        let length = match splice(from, None, &pipe.inlet, None, PIPE_BYTES, flags) {
            Ok(0) | Err(rustix::io::Errno::AGAIN) => return Ok(()),
            Ok(length) => length,
            Err(_) => return Err(Failure::Read),
        };
        let forward = |sent| Ok(splice(&pipe.outlet, None, to, None, length - sent, flags)?);
        write(to, length, |sent| {
            to.try_io(Interest::WRITABLE, || forward(sent))
        })
        .await?;
    }
}

async fn write(
    to: &TcpStream,
    length: usize,
    mut try_write_from: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), Failure> {
    let mut sent = 0;
    while sent < length {
        to.writable().await.map_err(|_| Failure::Write)?;
        match try_write_from(sent) {
            Ok(count) => sent += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => return Err(Failure::Write),
        }
    }
    Ok(())
}

struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    /// A pipe that is dropped with bytes in it never comes back, and makes room for a new one.
    _room: OwnedSemaphorePermit,
}

/// The daemon's few pipes, lent to whichever connections are busy.
#[derive(Clone)]
pub(crate) struct Pipes {
    idle: Arc<Mutex<Vec<Pipe>>>,
    room: Arc<Semaphore>,
}

impl Default for Pipes {
    fn default() -> Self {
        Self {
            idle: Arc::default(),
            room: Arc::new(Semaphore::new(MAX_PIPES)),
        }
    }
}

impl Pipes {
    fn take(&self) -> Option<Pipe> {
        let idle = self.idle.lock().pop();
        idle.or_else(|| self.create())
    }

    fn create(&self) -> Option<Pipe> {
        let room = self.room.clone().try_acquire_owned().ok()?;
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // Past the user's allowance the pipe stays small, and still works.
        let _ = fcntl_setpipe_size(&inlet, PIPE_BYTES);
        Some(Pipe {
            outlet,
            inlet,
            _room: room,
        })
    }

    fn put_back(&self, pipe: Pipe) {
        self.idle.lock().push(pipe);
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    async fn relayed(pipes: Pipes) -> (TcpStream, TcpStream) {
        let ((client, left), (right, server)) = (pair().await, pair().await);
        prepare(&left).and(prepare(&right)).unwrap();
        tokio::spawn(async move { relay(&left, &right, &pipes).await });
        (client, server)
    }

    async fn assert_bulk_survives_half_close(pipes: Pipes) {
        let (mut client, mut server) = relayed(pipes).await;
        let sent: Vec<u8> = (0..3_000_000u32).map(|index| (index % 251) as u8).collect();
        tokio::spawn(async move {
            let mut all = Vec::new();
            server.read_to_end(&mut all).await.unwrap();
            server.write_all(&all).await.unwrap();
        });
        client.write_all(&sent).await.unwrap();
        client.shutdown().await.unwrap();
        let mut echoed = Vec::new();
        client.read_to_end(&mut echoed).await.unwrap();
        assert!(echoed == sent);
    }

    #[tokio::test]
    async fn bulk_data_is_exact_through_a_pipe() {
        let pipes = Pipes::default();
        assert_bulk_survives_half_close(pipes.clone()).await;
        assert!(!pipes.idle.lock().is_empty());
    }

    #[tokio::test]
    async fn bulk_data_is_exact_when_others_hold_every_pipe() {
        let pipes = Pipes::default();
        let held: Vec<_> = std::iter::from_fn(|| pipes.take()).take(100).collect();
        assert_eq!(held.len(), MAX_PIPES);
        assert_bulk_survives_half_close(pipes).await;
    }

    #[tokio::test]
    async fn a_reset_arrives_as_a_reset() {
        let (mut client, server) = relayed(Pipes::default()).await;
        prepare(&server).unwrap();
        drop(server);
        assert_eq!(
            client.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );
    }
}
