//! The tokens for web endpoints that have `requires_proxy_auth=True`.

use sandlot_proto::client::*;

use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["WebhookTokenCreate"], create);
    rpcs.unary(Client, &["WebhookTokenList"], list);
    rpcs.idempotent(Client, &["WebhookTokenDelete"], delete);
    rpcs.refuse(
        &["WebhookToken"],
        "renaming a proxy token, or limiting it to an environment. Create, list or delete them",
    );
}

async fn create(call: Call, request: WebhookTokenCreateRequest) -> RpcResult<TokenCreateResponse> {
    let tokens = call.core().functions().proxy_tokens();
    let (token_id, token_secret) = tokens.create(request.name).await?;
    Ok(TokenCreateResponse {
        token_id,
        token_secret,
    })
}

async fn list(call: Call, (): ()) -> RpcResult<WebhookTokenListResponse> {
    let tokens = call.core().functions().proxy_tokens().list().await?;
    let tokens = tokens.into_iter().map(|token| WebhookToken {
        token_id: token.id,
        created_at: token.created_at,
        name: token.body.name,
    });
    Ok(WebhookTokenListResponse {
        tokens: tokens.collect(),
    })
}

async fn delete(call: Call, request: TokenDeleteRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .functions()
        .proxy_tokens()
        .delete(&request.token_id)
        .await?)
}
