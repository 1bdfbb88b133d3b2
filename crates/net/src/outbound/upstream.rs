//! Asks the host's name servers. `getaddrinfo` would cost a thread per look-up, for as long as a
//! sandbox's chosen name takes to fail, and knows only addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(5)];
const MAX_DATAGRAM_BYTES: usize = 4096;

/// The first definite answer. Only the question is passed on, in a message of our own.
pub(super) async fn ask(servers: &[SocketAddr], query: &Query) -> Option<Message> {
    let mut request = Message::new(rand::random(), MessageType::Query, OpCode::Query);
    request.metadata.recursion_desired = true;
    request.add_query(query.clone());
    for patience in PATIENCE {
        for server in servers {
            if let Ok(Ok(reply)) = timeout(patience, exchange(*server, &request)).await
                && matches!(
                    reply.metadata.response_code,
                    ResponseCode::NoError | ResponseCode::NXDomain
                )
            {
                return Some(reply);
            }
        }
    }
    None
}

async fn exchange(server: SocketAddr, request: &Message) -> io::Result<Message> {
    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket
        .send(&request.to_vec().map_err(io::Error::other)?)
        .await?;
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
    let reply = loop {
        let length = socket.recv(&mut datagram).await?;
        match Message::from_vec(&datagram[..length]) {
            Ok(reply) if reply.metadata.id == request.metadata.id => break reply,
            _ => {}
        }
    };
    if !reply.metadata.truncation {
        return Ok(reply);
    }
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, request).await?;
    read_framed(&mut stream).await
}

pub(super) async fn read_framed(stream: &mut TcpStream) -> io::Result<Message> {
    let mut bytes = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Message::from_vec(&bytes).map_err(io::Error::other)
}

pub(super) async fn write_framed(stream: &mut TcpStream, message: &Message) -> io::Result<()> {
    let bytes = message.to_vec().map_err(io::Error::other)?;
    let length = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&length.to_be_bytes(), &bytes[..]].concat())
        .await
}
