//! The argument with which the SDK's entrypoint expects a web request: its ASGI scope, pickled.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::extract::WebSocketUpgrade;
use bytes::Bytes;
use http::Version;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use prost::Message;
use sandlot_core::functions::Arguments;
use sandlot_core::{Error, Result};
use sandlot_proto::client::function_input::ArgsOneof;
use sandlot_proto::client::{DataFormat, FunctionInput};
use serde_pickle::{HashableValue, SerOptions, Value};

pub(super) fn arguments(
    head: &Parts,
    client: SocketAddr,
    method: &str,
    websocket: Option<&WebSocketUpgrade>,
) -> Result<Arguments> {
    let positional = Value::Tuple(vec![scope(head, client, websocket)]);
    let call = Value::Tuple(vec![positional, Value::Dict(BTreeMap::new())]);
    let pickle = serde_pickle::value_to_vec(&call, SerOptions::new());
    let input = FunctionInput {
        args_oneof: Some(ArgsOneof::Args(
            pickle.map_err(Error::during("encoding a request"))?.into(),
        )),
        data_format: DataFormat::Pickle.into(),
        method_name: Some(method.to_owned()),
        ..Default::default()
    };
    Ok(Arguments {
        index: 0,
        method: method.to_owned(),
        payload: Bytes::from(input.encode_to_vec()).into(),
    })
}

fn scope(head: &Parts, client: SocketAddr, websocket: Option<&WebSocketUpgrade>) -> Value {
    let text = |text: &str| Value::String(text.to_owned());
    let bytes = |bytes: &[u8]| Value::Bytes(bytes.to_vec());
    let headers = head.headers.iter();
    let headers = headers
        .map(|(name, value)| Value::Tuple(vec![bytes(name.as_ref()), bytes(value.as_ref())]));
    let client = vec![
        text(&client.ip().to_string()),
        Value::I64(client.port().into()),
    ];
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let mut fields = vec![
        ("asgi", dict(vec![("version", text("3.0"))])),
        (
            "http_version",
            text(if head.version == Version::HTTP_10 {
                "1.0"
            } else {
                "1.1"
            }),
        ),
        ("path", text(&percent_decode_str(path).decode_utf8_lossy())),
        ("raw_path", bytes(path.as_bytes())),
        ("root_path", text("")),
        ("query_string", bytes(query.as_bytes())),
        ("headers", Value::List(headers.collect())),
        ("client", Value::Tuple(client)),
    ];
    fields.extend(match websocket {
        None => [
            ("type", text("http")),
            ("scheme", text("https")),
            ("method", text(head.method.as_str())),
        ],
        Some(upgrade) => {
            let protocols = upgrade
                .requested_protocols()
                .filter_map(|name| name.to_str().ok());
            [
                ("type", text("websocket")),
                ("scheme", text("wss")),
                ("subprotocols", Value::List(protocols.map(text).collect())),
            ]
        }
    });
    dict(fields)
}

fn dict(fields: Vec<(&str, Value)>) -> Value {
    let entry = |(name, value): (&str, _)| (HashableValue::String(name.to_owned()), value);
    Value::Dict(fields.into_iter().map(entry).collect())
}
