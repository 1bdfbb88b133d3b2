//! The sandbox's resolver.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use super::{Proxy, upstream};
use crate::host::HostView;
use crate::policy::ranges::{HOST_ALIAS, HOST_ALIAS_NAME, PLACEHOLDERS};
use crate::policy::{DNS_PORT, Lookup};
use crate::relay::close_gently;

const MAX_QUERY_BYTES: usize = 512;
const MAX_LOOKUPS: usize = 128;

/// The name that a datagram asks for, if it is a query.
pub(super) fn queried_name(datagram: &[u8]) -> Option<String> {
    Some(plain_name(
        Message::from_vec(datagram).ok()?.queries.first()?.name(),
    ))
}

/// In lower case, with no final dot. Bytes that a host name cannot hold become `?`: above all a
/// dot inside a label, which would let one name pass for another.
fn plain_name(name: &Name) -> String {
    let plain = |byte: &u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
            char::from(byte.to_ascii_lowercase())
        }
        _ => '?',
    };
    name.iter()
        .map(|label| label.iter().map(plain).collect())
        .collect::<Vec<String>>()
        .join(".")
}

fn addresses_in(reply: &Message) -> impl Iterator<Item = Ipv4Addr> {
    reply
        .answers
        .iter()
        .filter_map(|record| match &record.data {
            RData::A(address) => Some(address.0),
            _ => None,
        })
}

#[derive(Clone)]
pub(super) struct Resolver(pub Arc<Proxy>);

impl Resolver {
    pub async fn serve_datagrams(&self, socket: &Arc<UdpSocket>) {
        let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
        let mut datagram = [0; MAX_QUERY_BYTES];
        // Past the limit, queries wait in the socket.
        while let Ok(slot) = lookups.clone().acquire_owned().await {
            let Ok((length, client)) = socket.recv_from(&mut datagram).await else {
                continue;
            };
            let Ok(request) = Message::from_vec(&datagram[..length]) else {
                continue;
            };
            if request.metadata.message_type != MessageType::Query {
                continue;
            }
            let (this, socket) = (self.clone(), socket.clone());
            tokio::spawn(self.0.closed.clone().run_until_cancelled_owned(async move {
                let _slot = slot;
                let reply = this.answer(&request).await;
                let mut bytes = reply.to_vec().ok()?;
                if bytes.len() > usize::from(request.max_payload()) {
                    bytes = reply.truncate().to_vec().ok()?;
                }
                socket.send_to(&bytes, client).await.ok()
            }));
        }
    }

    pub async fn serve_stream(&self, client: &mut TcpStream) -> io::Result<()> {
        close_gently(client);
        loop {
            let request = upstream::read_framed(client).await?;
            upstream::write_framed(client, &self.answer(&request).await).await?;
        }
    }

    async fn answer(&self, request: &Message) -> Message {
        let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.queries.clone_from(&request.queries);
        match self.resolve(request).await {
            Ok(found) => {
                reply.metadata.response_code = found.metadata.response_code;
                reply.answers = found.answers;
                reply.authorities = found.authorities;
            }
            Err(code) => reply.metadata.response_code = code,
        }
        reply
    }

    async fn resolve(&self, request: &Message) -> Result<Message, ResponseCode> {
        let [query] = &request.queries[..] else {
            return Err(ResponseCode::FormErr);
        };
        // The host's resolver may trust the daemon's address with more than look-ups.
        if request.metadata.op_code != OpCode::Query
            || query.query_class() != DNSClass::IN
            || matches!(query.query_type(), RecordType::AXFR | RecordType::IXFR)
        {
            return Err(ResponseCode::NotImp);
        }
        let name = plain_name(query.name());
        let proxy = &self.0;
        if let Some(address) = proxy.bridge.get().and_then(|it| it.address_of(&name)) {
            return Ok(reply_with(query, vec![address]));
        }
        let found = match proxy.lookup(&name) {
            Ok(Lookup::Placeholder) => {
                let address = self.placeholder(&name).ok_or(ResponseCode::NXDomain)?;
                reply_with(query, vec![address])
            }
            Ok(Lookup::Host) => {
                let view = proxy.host.view().await.or(Err(ResponseCode::ServFail))?;
                look_up(query, &view).await.ok_or(ResponseCode::ServFail)?
            }
            Err(rule) => {
                proxy.attempts.lock().by_name(&name, DNS_PORT, false, rule);
                return Err(ResponseCode::NXDomain);
            }
        };
        let mut attempts = proxy.attempts.lock();
        addresses_in(&found).for_each(|address| attempts.remember_name(address, &name));
        Ok(found)
    }

    /// What the container would get for `name`.
    pub async fn addresses(&self, name: &str, lookup: Lookup) -> Vec<Ipv4Addr> {
        match (lookup, self.0.host.view().await) {
            (Lookup::Placeholder, _) => Vec::from_iter(self.placeholder(name)),
            (Lookup::Host, Ok(view)) => addresses_of(name, &view).await,
            (Lookup::Host, Err(_)) => Vec::new(),
        }
    }

    /// In a replay, a name that was not recorded resolves too, so that the miss can name the
    /// request. But one without a dot is more likely that of a sidecar that is not running.
    fn placeholder(&self, name: &str) -> Option<Ipv4Addr> {
        let replay = self.0.interceptor.replay();
        if !name.contains('.') && !replay.is_some_and(|it| it.index.has_host(name)) {
            return None;
        }
        // Two names may share an address: a request names its server itself.
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        PLACEHOLDERS
            .hosts()
            .nth(hasher.finish() as usize % PLACEHOLDERS.hosts().count())
    }
}

/// The addresses that a sandbox would get for `name`. The caller has asked the policy already.
pub(crate) async fn addresses_of(name: &str, view: &HostView) -> Vec<Ipv4Addr> {
    let Ok(name) = Name::from_ascii(format!("{name}.")) else {
        return Vec::new();
    };
    let found = look_up(&Query::query(name, RecordType::A), view).await;
    found.iter().flat_map(addresses_in).collect()
}

async fn look_up(query: &Query, view: &HostView) -> Option<Message> {
    let name = plain_name(query.name());
    if name == HOST_ALIAS_NAME {
        return Some(reply_with(query, vec![HOST_ALIAS]));
    }
    let listed = view.listed(&name);
    match query.query_type() {
        RecordType::A if !listed.is_empty() => Some(reply_with(query, listed)),
        // There is no IPv6 route, so such an address would only be tried in vain.
        RecordType::AAAA => Some(reply_with(query, Vec::new())),
        _ => upstream::ask(&view.nameservers, query).await,
    }
}

/// The answer for a name that has these addresses and no other records. It is not to be cached.
fn reply_with(query: &Query, addresses: Vec<Ipv4Addr>) -> Message {
    let mut reply = Message::response(0, OpCode::Query);
    if query.query_type() == RecordType::A {
        let record = |address: Ipv4Addr| {
            Record::from_rdata(query.name().clone(), 0, RData::A(address.into()))
        };
        reply.answers = addresses.into_iter().map(record).collect();
    }
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dot_or_an_escape_inside_a_label_is_not_passed_on() {
        let name = Name::from_labels([&b"\x1b[2J"[..], b"x.Example", b"COM"]).unwrap();
        assert_eq!(plain_name(&name), "??2j.x?example.com");
    }
}
