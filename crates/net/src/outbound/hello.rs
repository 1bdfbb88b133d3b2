//! Reads the server name from the start of a TLS connection, without ending TLS.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_BYTES: u64 = 64 << 10;

pub(super) struct Hello {
    /// In lower case, with no final dot.
    pub name: String,
    /// All that was read, for the real server.
    pub bytes: Vec<u8>,
}

/// `None` unless the stream opens with a TLS handshake that names a server.
pub(super) async fn read(stream: impl AsyncRead + Unpin) -> Option<Hello> {
    let mut stream = stream.take(MAX_BYTES);
    let mut acceptor = Acceptor::default();
    let mut bytes = Vec::with_capacity(2048);
    loop {
        let seen = bytes.len();
        stream
            .read_buf(&mut bytes)
            .await
            .ok()
            .filter(|count| *count > 0)?;
        let mut unseen = &bytes[seen..];
        while !unseen.is_empty() {
            acceptor.read_tls(&mut unseen).ok()?;
            if let Some(accepted) = acceptor.accept().ok()? {
                let name = accepted
                    .client_hello()
                    .server_name()?
                    .trim_end_matches('.')
                    .to_ascii_lowercase();
                return Some(Hello { name, bytes });
            }
        }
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
        let (_, hello) = tokio::join!(near.write_all(&sent), read(far));
        let hello = hello.unwrap();
        assert_eq!(
            (hello.name.as_str(), hello.bytes),
            ("api.example.com", sent)
        );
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
            assert!(read(bytes).await.is_none());
        }
    }
}
