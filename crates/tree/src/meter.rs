//! Bounds what a tar holds between its files' data, all of which the tar crate keeps in memory.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};

const MAX_HEADER_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct TarMeter {
    position: Cell<u64>,
    in_data: Cell<bool>,
    /// What has been read since the last data.
    headers: RefCell<Vec<u8>>,
}

impl TarMeter {
    /// Fails once too much has been read since the last call of [`Self::exempt`].
    pub fn reader(&self, reader: impl Read) -> impl Read {
        Metered {
            reader,
            meter: self,
        }
    }

    /// Runs work that reads one member's data, which may be of any length.
    pub fn exempt<T>(&self, work: impl FnOnce() -> T) -> T {
        self.in_data.set(true);
        let result = work();
        self.in_data.set(false);
        self.headers.borrow_mut().clear();
        result
    }

    /// The whole blocks that have been read since the last data.
    pub(crate) fn take_headers(&self) -> Vec<u8> {
        let mut headers = self.headers.take();
        headers.drain(..headers.len() % crate::pack::BLOCK as usize);
        headers
    }

    pub(crate) fn position(&self) -> u64 {
        self.position.get()
    }
}

struct Metered<'a, R> {
    reader: R,
    meter: &'a TarMeter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, meter) = (self.reader.read(buffer)?, self.meter);
        meter.position.update(|bytes| bytes + length as u64);
        let mut headers = meter.headers.borrow_mut();
        if !meter.in_data.get() {
            headers.extend_from_slice(&buffer[..length]);
        }
        if headers.len() > MAX_HEADER_BYTES {
            return Err(io::Error::other("over 16 MiB that belong to no file"));
        }
        Ok(length)
    }
}
