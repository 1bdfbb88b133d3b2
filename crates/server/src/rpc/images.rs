//! Image builds, their logs, and published names.

use std::time::SystemTime;

use futures::{Stream, StreamExt, stream};
use sandlot_builder::{BuildReader, BuildRequest, Cache};
use sandlot_core::builds::BuildInputs;
use sandlot_core::faults::Operation;
use sandlot_core::ids::check_name;
use sandlot_core::store::environment_or_default;
use sandlot_image::{ImageConfig, Outcome};
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::*;
use tokio::time::Instant;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["ImageGetOrCreate"], get_or_create)
        .access(Functions)
        .fault(Operation::ImageBuild);
    rpcs.server_streaming(Client, &["ImageJoinStreaming"], join)
        .access(Functions);
    rpcs.unary(Client, &["ImageBuildChainGet"], build_chain)
        .access(Functions);
    rpcs.unary(Client, &["ImageFromId"], from_id)
        .access(Functions);
    rpcs.idempotent(Client, &["ImageDelete"], delete)
        .access(Functions);
    rpcs.idempotent(Client, &["ImagePublish"], publish)
        .access(Functions);
    rpcs.unary(Client, &["ImageGetByTag"], get_by_name)
        .access(Functions);
    rpcs.unary(Client, &["ImageListTags"], list_names)
        .access(Functions);
    rpcs.idempotent(Client, &["ImageNameDelete"], delete_name)
        .access(Functions);
}

async fn get_or_create(
    call: Call,
    request: ImageGetOrCreateRequest,
) -> RpcResult<ImageGetOrCreateResponse> {
    let image = request
        .image
        .ok_or_else(|| RpcError::invalid("The request defines no image."))?;
    let mut build = BuildRequest {
        platform: platform(&image),
        // An entry may be several lines, or half of a continued one.
        dockerfile: image.dockerfile_commands.join("\n"),
        bases: image
            .base_images
            .into_iter()
            .map(|base| (base.docker_tag, base.image_id))
            .collect(),
        context_mount: decode::given(image.context_mount_id),
        context_files: image
            .context_files
            .into_iter()
            .map(|file| (file.filename, file.data))
            .collect(),
        build_args: image.build_args,
        cache: match (request.force_build, request.ignore_cache) {
            (_, true) => Cache::Ignore,
            (true, false) => Cache::Replace,
            (false, false) => Cache::Use,
        },
        app_id: request.app_id,
        ..BuildRequest::default()
    };
    let mut inputs = BuildInputs {
        secret_ids: image.secret_ids,
        registry_secret_id: image
            .image_registry_config
            .and_then(|config| decode::given(config.secret_id)),
        volumes: decode::volume_mounts(image.volume_mounts),
        parent: call.container().map(|container| container.as_parent()),
    };
    if let Some(function) = image.build_function {
        let (functions, step) = (
            call.core().functions(),
            super::functions::build_call(&call, function),
        );
        functions
            .add_to_build(&request.build_function_id, step, &mut build, &mut inputs)
            .await?;
    }
    let started = call.core().builds().build(build, inputs).await?;
    started
        .stand_ins
        .into_iter()
        .for_each(|sentence| call.warn_client_once(sentence));
    let (result, metadata) = started.outcome.map(ending).unzip();
    Ok(ImageGetOrCreateResponse {
        image_id: started.id,
        result,
        metadata: metadata.flatten(),
    })
}

/// Older clients name the platform by two enums.
fn platform(image: &Image) -> Option<String> {
    let named = match (image.os(), image.arch()) {
        (Os::WindowsServer, _) => Some("windows"),
        (Os::Darwin, _) => Some("darwin"),
        (_, Arch::X8664) => Some("linux/amd64"),
        (_, Arch::Aarch64) => Some("linux/arm64"),
        (_, Arch::Unspecified) => None,
    };
    decode::given(image.platform.clone()).or(named.map(str::to_owned))
}

fn ending(outcome: Outcome) -> (GenericResult, Option<ImageMetadata>) {
    match outcome {
        Ok(config) => (encode::success(), Some(metadata(config))),
        Err(exception) => (
            GenericResult {
                status: GenericStatus::Failure.into(),
                exception,
                ..Default::default()
            },
            None,
        ),
    }
}

fn metadata(config: ImageConfig) -> ImageMetadata {
    ImageMetadata {
        workdir: config.workdir,
        entrypoint: config.entrypoint,
        cmd: config.cmd,
        ..Default::default()
    }
}

async fn join(
    call: Call,
    request: ImageJoinStreamingRequest,
) -> RpcResult<impl Stream<Item = RpcResult<ImageJoinStreamingResponse>>> {
    let images = call.core().images();
    let replies = match call.core().builds().builder().build_log(&request.image_id) {
        Some(log) => {
            let deadline = Instant::now() + decode::poll_time(request.timeout);
            follow(log, request.last_entry_id.parse().unwrap_or(0), deadline).left_stream()
        }
        None => stream::iter([last_reply(Ok(images.get(&request.image_id).await?.config))])
            .right_stream(),
    };
    Ok(replies.map(Ok))
}

/// The result comes in a reply of its own, since `modal image logs` reads no text beside it.
fn follow(
    log: BuildReader,
    position: usize,
    deadline: Instant,
) -> impl Stream<Item = ImageJoinStreamingResponse> {
    stream::unfold(Some(position), move |position| {
        let log = log.clone();
        async move {
            let update = tokio::time::timeout_at(deadline, log.read(position?))
                .await
                .ok()?;
            if let (Some(outcome), "") = (update.outcome, &*update.text) {
                return Some((last_reply(outcome), None));
            }
            let text = TaskLogs {
                data: update.text,
                file_descriptor: FileDescriptor::Stdout.into(),
                ..Default::default()
            };
            let reply = ImageJoinStreamingResponse {
                task_logs: vec![text],
                entry_id: update.next.to_string(),
                ..Default::default()
            };
            Some((reply, Some(update.next)))
        }
    })
}

fn last_reply(outcome: Outcome) -> ImageJoinStreamingResponse {
    let (result, metadata) = ending(outcome);
    ImageJoinStreamingResponse {
        result: Some(result),
        metadata,
        eof: true,
        ..Default::default()
    }
}

/// The client then reads each step's log from its app's, where the image's id is the task's.
async fn build_chain(
    call: Call,
    request: ImageBuildChainGetRequest,
) -> RpcResult<ImageBuildChainGetResponse> {
    let images = call.core().images();
    let chain = call
        .core()
        .builds()
        .builder()
        .build_chain(&request.image_id);
    if chain.is_empty() {
        images.get(&request.image_id).await?;
        call.warn("sandlot keeps a build's log only in the daemon that ran it. Use force_build=True to see it again.");
    }
    let steps = chain.into_iter().map(|step| ImageBuildStep {
        builder_task_id: step.id.clone(),
        image_id: step.id,
        builder_app_id: step.app_id,
        started_at: Some(step.started.into()),
        finished_at: Some(step.ended.unwrap_or_else(SystemTime::now).into()),
    });
    Ok(ImageBuildChainGetResponse {
        build_steps: steps.collect(),
    })
}

async fn from_id(call: Call, request: ImageFromIdRequest) -> RpcResult<ImageFromIdResponse> {
    let image = call.core().images().get(&request.image_id).await?;
    call.core().images().catalog().hand_out(&image.id).await?;
    Ok(ImageFromIdResponse {
        image_id: image.id,
        metadata: Some(metadata(image.config)),
    })
}

async fn delete(call: Call, request: ImageDeleteRequest) -> RpcResult<()> {
    Ok(call.core().images().delete(&request.image_id).await?)
}

/// Splits `[environment/]name[:tag]` into the environment and `name:tag`.
fn full_name<'a>(text: &'a str, environment: &'a str) -> RpcResult<(&'a str, String)> {
    let (environment, name) = text.rsplit_once('/').unwrap_or((environment, text));
    let (name, tag) = name.split_once(':').unwrap_or((name, "latest"));
    check_name("Image", name)?;
    check_name("Image tag", tag)?;
    Ok((environment_or_default(environment), format!("{name}:{tag}")))
}

async fn publish(call: Call, request: ImagePublishRequest) -> RpcResult<ImagePublishResponse> {
    let (environment, name) = full_name(&request.tag, &request.environment_name)?;
    call.core()
        .images()
        .publish(environment, &name, &request.image_id)
        .await?;
    Ok(ImagePublishResponse {
        image_id: request.image_id,
        ..Default::default()
    })
}

async fn get_by_name(
    call: Call,
    request: ImageGetByTagRequest,
) -> RpcResult<ImageGetByTagResponse> {
    let (environment, name) = full_name(&request.tag, &request.environment_name)?;
    let catalog = call.core().images().catalog();
    let image_id = catalog.published(environment, &name).await?;
    catalog.hand_out(&image_id).await?;
    Ok(ImageGetByTagResponse { image_id })
}

async fn delete_name(call: Call, request: ImageNameDeleteRequest) -> RpcResult<()> {
    let (environment, name) = full_name(&request.tag, "")?;
    Ok(call
        .core()
        .images()
        .catalog()
        .unpublish(environment, &name)
        .await?)
}

/// A page's token is the last name of the page before.
async fn list_names(call: Call, request: ImageListTagsRequest) -> RpcResult<ImageListTagsResponse> {
    let environment = environment_or_default(&request.environment_name);
    let mut names = call
        .core()
        .images()
        .catalog()
        .list_published(environment)
        .await?;
    names.retain(|named| {
        named.name.starts_with(&request.tag_prefix)
            && named.name > request.page_token
            && ["", &named.image_id].contains(&&*request.image_id)
    });
    let (length, mut next_page_token) = (request.max_objects as usize, String::new());
    if (1..names.len()).contains(&length) {
        names.truncate(length);
        next_page_token.clone_from(&names[length - 1].name);
    }
    let items = names.into_iter().map(|named| ImageListTagsItem {
        tag: named.name,
        image_id: named.image_id,
        created_at: named.created as f64,
        updated_at: named.updated as f64,
        last_published_by: encode::WORKSPACE.into(),
        ..Default::default()
    });
    Ok(ImageListTagsResponse {
        items: items.collect(),
        next_page_token,
        environment_name: environment.into(),
    })
}
