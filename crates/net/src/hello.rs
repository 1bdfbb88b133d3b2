//! Reads the server name from the start of a TLS connection, without ending TLS.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_BYTES: u64 = 64 << 10;

pub(crate) struct Hello {
    /// In lower case, with no final dot.
    pub name: Option<String>,
    /// What the client offers by ALPN.
    pub protocols: Vec<Vec<u8>>,
}

/// `None` unless the stream opens with a TLS handshake. `bytes` holds what has been read so far,
/// and gets all that this reads.
pub(crate) async fn read(stream: impl AsyncRead + Unpin, bytes: &mut Vec<u8>) -> Option<Hello> {
    let (mut stream, mut acceptor, mut seen) = (stream.take(MAX_BYTES), Acceptor::default(), 0);
    bytes.reserve(2048);
    loop {
        let mut unseen = &bytes[seen..];
        while !unseen.is_empty() {
            acceptor.read_tls(&mut unseen).ok()?;
            if let Some(accepted) = acceptor.accept().ok()? {
                let hello = accepted.client_hello();
                let plain = |name: &str| name.trim_end_matches('.').to_ascii_lowercase();
                return Some(Hello {
                    name: hello.server_name().map(plain),
                    protocols: hello.alpn().into_iter().flatten().map(Vec::from).collect(),
                });
            }
        }
        seen = bytes.len();
        stream
            .read_buf(bytes)
            .await
            .ok()
            .filter(|count| *count > 0)?;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{ClientConfig, ClientConnection, RootCertStore};
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn hello_for(server: &'static str) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(Arc::new(crate::crypto_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        let mut bytes = Vec::new();
        let mut client =
            ClientConnection::new(Arc::new(config), server.try_into().unwrap()).unwrap();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[tokio::test]
    async fn a_hello_that_arrives_byte_by_byte_is_read_and_kept() {
        let sent = hello_for("API.Example.com");
        let (mut near, far) = tokio::io::duplex(1);
        let mut kept = Vec::new();
        let (_, hello) = tokio::join!(near.write_all(&sent), read(far, &mut kept));
        assert_eq!(hello.unwrap().name.unwrap(), "api.example.com");
        assert_eq!(kept, sent);
    }

    #[tokio::test]
    async fn anything_else_has_no_name() {
        let whole = hello_for("example.com");
        for bytes in [
            &hello_for("192.0.2.1")[..],
            &whole[..40],
            b"GET / HTTP/1.1\r\nHost: example.com\r\n\r\n",
            b"",
        ] {
            let hello = read(bytes, &mut Vec::new()).await;
            assert!(hello.is_none_or(|hello| hello.name.is_none()));
        }
    }
}
