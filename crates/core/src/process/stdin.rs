//! A process's input. Writes carry their offset, so a repeated or resumed one adds nothing twice.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What Ctrl-D types. It is a terminal's only end of input.
const END_OF_TRANSMISSION: u8 = 4;

#[derive(Debug, PartialEq)]
pub(super) enum WriteError {
    Gap {
        written: u64,
    },
    Closed,
    /// The process no longer reads.
    Broken,
}

#[derive(Default)]
struct State {
    sink: Option<Arc<AsyncFd<OwnedFd>>>,
    is_terminal: bool,
    written: u64,
    ended_by_client: bool,
}

#[derive(Default)]
pub(super) struct Stdin(Mutex<State>);

impl Stdin {
    pub fn connect(&self, sink: OwnedFd, is_terminal: bool) -> io::Result<()> {
        let sink = Arc::new(sandlot_runtime::watch(sink, Interest::WRITABLE)?);
        let mut state = self.0.lock();
        state.sink = Some(sink);
        state.is_terminal = is_terminal;
        Ok(())
    }

    /// Bytes written, and whether the client has ended the input.
    pub fn status(&self) -> (u64, bool) {
        let state = self.0.lock();
        (state.written, state.ended_by_client)
    }

    /// Cancel-safe, and safe beside another write of the same bytes.
    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), WriteError> {
        loop {
            let sink = {
                let state = self.0.lock();
                if unwritten(&state, offset, data)?.is_empty() {
                    return Ok(());
                }
                state.sink.clone().ok_or(if state.ended_by_client {
                    WriteError::Closed
                } else {
                    WriteError::Broken
                })?
            };
            let write_some = |sink: &OwnedFd| {
                let mut state = self.0.lock();
                let rest = unwritten(&state, offset, data).unwrap_or_default();
                state.written += rustix::io::write(sink, rest)? as u64;
                Ok(())
            };
            sink.async_io(Interest::WRITABLE, write_some)
                .await
                .map_err(|_| WriteError::Broken)?;
        }
    }

    pub async fn end(&self) {
        let terminal = {
            let mut state = self.0.lock();
            state.ended_by_client = true;
            state.sink.take().filter(|_| state.is_terminal)
        };
        if let Some(terminal) = terminal {
            let type_it =
                |terminal: &OwnedFd| Ok(rustix::io::write(terminal, &[END_OF_TRANSMISSION])?);
            // An error means that nobody is left to read it.
            drop(terminal.async_io(Interest::WRITABLE, type_it).await);
        }
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = rustix::termios::Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        if let Some(sink) = &self.0.lock().sink {
            _ = rustix::termios::tcsetwinsize(sink.get_ref(), size);
        }
    }

    pub fn disconnect(&self) {
        self.0.lock().sink = None;
    }
}

fn unwritten<'a>(state: &State, offset: u64, data: &'a [u8]) -> Result<&'a [u8], WriteError> {
    let seen = state.written.checked_sub(offset).ok_or(WriteError::Gap {
        written: state.written,
    })?;
    Ok(&data[seen.min(data.len() as u64) as usize..])
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn overlapping_writes_arrive_once_and_a_gap_is_refused() {
        let (mut reader, writer) = io::pipe().unwrap();
        let stdin = Stdin::default();
        stdin.connect(writer.into(), false).unwrap();
        for (offset, data) in [(0, "abc"), (0, "abc"), (1, "bcde"), (2, "c"), (5, "f")] {
            stdin.write(offset, data.as_bytes()).await.unwrap();
        }
        assert_eq!(
            stdin.write(7, b"h").await,
            Err(WriteError::Gap { written: 6 })
        );
        stdin.end().await;
        assert_eq!(stdin.write(5, b"f").await, Ok(()));
        assert_eq!(stdin.write(6, b"g").await, Err(WriteError::Closed));
        let mut read = String::new();
        reader.read_to_string(&mut read).unwrap();
        assert_eq!(read, "abcdef");
    }
}
