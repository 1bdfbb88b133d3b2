//! A WebSocket, which is one call for as long as it is open.

use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use axum::response::Response;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use http::StatusCode;
use sandlot_proto::client::asgi::{
    Type, WebsocketConnect, WebsocketDisconnect, WebsocketReceive, websocket_receive,
    websocket_send,
};

use super::Refusal;
use super::exchange::{Exchange, Sender};

/// Modal's limit, on what a client sends.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// The protocol's.
const MAX_REASON_BYTES: usize = 123;

/// `permit` is kept until the socket closes.
pub(super) async fn answer(
    mut exchange: Exchange,
    upgrade: WebSocketUpgrade,
    permit: impl Send + 'static,
) -> Result<Response, Refusal> {
    exchange.goodbye = disconnect(close_code::ABNORMAL);
    exchange
        .sender()
        .send(Type::WebsocketConnect(WebsocketConnect {}))
        .await;
    let Some(Type::WebsocketAccept(accept)) = exchange.receive().await? else {
        let text = "The endpoint did not accept the WebSocket.".into();
        return Err(Refusal(StatusCode::FORBIDDEN, text));
    };
    let headers = exchange.headers(&accept.headers)?;
    let upgrade = upgrade
        .protocols(accept.subprotocol)
        .max_message_size(MAX_MESSAGE_BYTES);
    let mut response = upgrade
        .max_frame_size(MAX_MESSAGE_BYTES)
        .on_upgrade(|socket| async {
            relay(exchange, socket).await;
            drop(permit);
        });
    let handshake = std::mem::replace(response.headers_mut(), headers);
    response.headers_mut().extend(handshake);
    Ok(response)
}

async fn relay(mut exchange: Exchange, socket: WebSocket) {
    let (mut sink, stream) = socket.split();
    let code = tokio::select! {
        code = to_container(stream, exchange.sender()) => code,
        code = to_client(&mut exchange, &mut sink) => code,
    };
    exchange.goodbye = disconnect(code);
    drop(exchange);
    drop(sink.close().await);
}

/// Returns the code with which the socket closed.
async fn to_container(mut stream: SplitStream<WebSocket>, container: Sender) -> u16 {
    while let Some(Ok(message)) = stream.next().await {
        let content = Some(match message {
            Message::Text(text) => websocket_receive::Content::Text(text.to_string()),
            Message::Binary(bytes) => websocket_receive::Content::Bytes(bytes),
            Message::Close(frame) => return frame.map_or(close_code::STATUS, |frame| frame.code),
            Message::Ping(_) | Message::Pong(_) => continue,
        });
        container
            .send(Type::WebsocketReceive(WebsocketReceive { content }))
            .await;
    }
    close_code::ABNORMAL
}

/// Returns the code with which the socket closed.
async fn to_client(exchange: &mut Exchange, sink: &mut SplitSink<WebSocket, Message>) -> u16 {
    let (code, mut reason) = loop {
        let message = match exchange.receive().await {
            Ok(Some(Type::WebsocketSend(send))) => match send.content {
                Some(websocket_send::Content::Text(text)) => Message::text(text),
                Some(websocket_send::Content::Bytes(bytes)) => Message::binary(bytes),
                None => continue,
            },
            Ok(Some(Type::WebsocketClose(close))) => {
                let code = close.code.and_then(|code| code.try_into().ok());
                break (code.unwrap_or(close_code::NORMAL), close.reason);
            }
            Ok(Some(_)) => continue,
            Ok(None) => break (close_code::NORMAL, String::new()),
            Err(refusal) => break (close_code::ERROR, refusal.1),
        };
        if sink.send(message).await.is_err() {
            return close_code::ABNORMAL;
        }
    };
    reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    let reason = reason.into();
    drop(
        sink.send(Message::Close(Some(CloseFrame { code, reason })))
            .await,
    );
    code
}

fn disconnect(code: u16) -> Type {
    Type::WebsocketDisconnect(WebsocketDisconnect {
        code: Some(code.into()),
    })
}
