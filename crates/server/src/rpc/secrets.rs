//! Secrets. No reply holds a value.

use sandlot_core::secrets::Secret;
use sandlot_core::store::{self, environment_or_default};
use sandlot_proto::client::*;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["SecretGetOrCreate"], get_or_create)
        .access(Functions);
    rpcs.unary(Client, &["SecretGetInfo"], info)
        .access(Functions);
    rpcs.unary(Client, &["SecretUpdate"], update)
        .access(Functions);
    rpcs.idempotent(Client, &["SecretDelete"], delete)
        .access(Functions);
    rpcs.unary(Client, &["SecretList"], list).access(Functions);
}

fn metadata(secret: &store::Object<Secret>) -> SecretMetadata {
    SecretMetadata {
        name: secret.name.clone().unwrap_or_default(),
        creation_info: Some(encode::creation_info(secret.created_at)),
        keys: secret.body.values.keys().cloned().collect(),
        environment_name: secret.environment.clone(),
        ..Default::default()
    }
}

async fn get_or_create(
    call: Call,
    request: SecretGetOrCreateRequest,
) -> RpcResult<SecretGetOrCreateResponse> {
    let (secrets, name) = (call.core().secrets(), &request.deployment_name);
    // JavaScript makes a nameless one with no creation type.
    let secret = match decode::creation(request.object_creation_type()).filter(|_| !name.is_empty())
    {
        Some(creation) => {
            secrets
                .named(&request.environment_name, name, creation, request.env_dict)
                .await?
        }
        None => secrets.nameless(&request.environment_name, request.env_dict)?,
    };
    let missing: Vec<_> = request
        .required_keys
        .into_iter()
        .filter(|key| !secret.body.values.contains_key(key))
        .collect();
    if !missing.is_empty() {
        return Err(RpcError::not_found(format!(
            "Secret is missing key(s): {}",
            missing.join(", ")
        )));
    }
    Ok(SecretGetOrCreateResponse {
        metadata: Some(metadata(&secret)),
        secret_id: secret.id,
    })
}

async fn info(call: Call, request: SecretGetInfoRequest) -> RpcResult<SecretGetInfoResponse> {
    Ok(SecretGetInfoResponse {
        metadata: Some(metadata(
            &call.core().secrets().get(&request.secret_id).await?,
        )),
    })
}

async fn update(call: Call, request: SecretUpdateRequest) -> RpcResult<()> {
    let changes = request
        .updates
        .into_iter()
        .map(|update| (update.key, update.value))
        .collect();
    Ok(call
        .core()
        .secrets()
        .update(&request.secret_id, changes)
        .await?)
}

async fn delete(call: Call, request: SecretDeleteRequest) -> RpcResult<()> {
    Ok(call.core().secrets().delete(&request.secret_id).await?)
}

async fn list(call: Call, request: SecretListRequest) -> RpcResult<SecretListResponse> {
    let secrets = call
        .core()
        .secrets()
        .list(&request.environment_name, decode::page(request.pagination))
        .await?;
    let item = |secret: store::Object<Secret>| SecretListItem {
        metadata: Some(metadata(&secret)),
        label: secret.name.unwrap_or_default(),
        created_at: secret.created_at,
        environment_name: secret.environment,
        secret_id: secret.id,
        ..Default::default()
    };
    let environment_name = environment_or_default(&request.environment_name).into();
    Ok(SecretListResponse {
        items: secrets.into_iter().map(item).collect(),
        environment_name,
    })
}
