//! Host names that servers on the host's loopback answer for.

use std::num::NonZeroU16;
use std::str::FromStr;

use parking_lot::Mutex;

use crate::policy::Domain;
use crate::policy::ranges::HOST_ALIAS_NAME;
use crate::{Error, Result};

const MAX_MOCKS: usize = 1000;

/// Written `NAME=PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mock {
    name: Domain,
    port: NonZeroU16,
}

impl FromStr for Mock {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (name, port) = text.split_once('=')?;
            let name = name.trim().trim_end_matches('.');
            let is_host = name != "*" && name.parse::<std::net::Ipv4Addr>().is_err();
            let is_ours = name.eq_ignore_ascii_case(HOST_ALIAS_NAME);
            Some(Self {
                name: Domain::parse(name).ok().filter(|_| is_host && !is_ours)?,
                port: port.trim().parse().ok()?,
            })
        };
        parse().ok_or(Error::InvalidMock)
    }
}

pub struct Mocks {
    daemon_port: u16,
    /// How many of the first came from the daemon's options.
    standing: usize,
    all: Mutex<Vec<Mock>>,
}

impl Mocks {
    pub(crate) fn new(standing: Vec<Mock>, daemon_port: u16) -> Result<Self> {
        let mocks = Self {
            daemon_port,
            standing: standing.len(),
            all: Mutex::default(),
        };
        standing.into_iter().try_for_each(|mock| mocks.add(mock))?;
        Ok(mocks)
    }

    /// It takes the place of an earlier one of the same name.
    pub fn add(&self, mock: Mock) -> Result<()> {
        let mut all = self.all.lock();
        if mock.port.get() == self.daemon_port {
            return Err(Error::MockOfDaemon(self.daemon_port));
        }
        if all.len() >= MAX_MOCKS {
            return Err(Error::TooManyMocks(MAX_MOCKS));
        }
        all.push(mock);
        Ok(())
    }

    /// Leaves those that the daemon started with.
    pub fn clear(&self) {
        self.all.lock().truncate(self.standing);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.lock().is_empty()
    }

    /// The most specific name wins. `host` is in lower case, with no final dot.
    pub(crate) fn port_of(&self, host: &str) -> Option<u16> {
        let all = self.all.lock();
        let matching = all.iter().filter(|mock| mock.name.matches(host));
        Some(
            matching
                .max_by_key(|mock| mock.name.suffix().len())?
                .port
                .get(),
        )
    }

    /// As `no_proxy` lists them.
    pub(crate) fn suffixes(&self) -> Vec<String> {
        let all = self.all.lock();
        all.iter().map(|mock| mock.name.suffix().into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_and_then_the_latest_mock_answers() {
        let standing = ["a.b.test=1", " *.B.test. = 2", "*.test.b.test=3"];
        let mocks = Mocks::new(standing.map(|text| text.parse().unwrap()).into(), 9).unwrap();
        let ports =
            || ["a.b.test", "c.b.test", "x.test.b.test", "b.test"].map(|it| mocks.port_of(it));
        mocks.add("a.b.test=4".parse().unwrap()).unwrap();
        assert_eq!(ports(), [Some(4), Some(2), Some(3), None]);
        mocks.clear();
        assert_eq!(ports()[0], Some(1));
        assert!(mocks.add("a.test=9".parse().unwrap()).is_err());
    }

    #[test]
    fn a_mock_needs_a_host_name_and_a_port() {
        for text in [
            "a.test",
            "a.test=0",
            "a.test=70000",
            "=1",
            "*=1",
            "192.0.2.1=1",
            "https://a.test=1",
        ] {
            assert!(text.parse::<Mock>().is_err(), "{text}");
        }
    }
}
