//! From a function's definition on the wire to the core's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use sandlot_core::functions::{self, Limits, Retries, Scaling, Settings, Template, WebSettings};
use sandlot_core::{Error, Result};
use sandlot_proto::client::schedule::ScheduleOneof;
use sandlot_proto::client::*;
use sandlot_runtime::RuntimeRequest;

use crate::rpc::{decode, runtime};

pub(crate) fn decode_definition(wire: &Bytes) -> Result<Function> {
    Function::decode(wire.clone()).map_err(Error::during("reading a function's definition"))
}

pub(super) fn settings(wire: &Bytes, options: &[Bytes]) -> Result<Settings> {
    let mut definition = decode_definition(wire)?;
    for each in options {
        let each = FunctionOptions::decode(each.clone());
        apply(
            &mut definition,
            each.map_err(Error::during("reading a function's options"))?,
        );
    }
    Ok(Settings {
        wire: match options {
            [] => wire.clone(),
            _ => definition.encode_to_vec().into(),
        },
        is_restricted: definition.untrusted,
        has_exit_hooks: definition.is_class
            || definition
                .webhook_config
                .as_ref()
                .is_some_and(|web| web.r#type != 0),
        limits: limits(&definition),
        scaling: scaling(&definition),
        retries: definition.retry_policy.map(retries).unwrap_or_default(),
        schedule: definition
            .schedule
            .as_ref()
            .map(schedule)
            .transpose()?
            .flatten(),
        web: web(
            definition.webhook_config.as_ref(),
            &definition.method_definitions,
        ),
        template: template(definition),
    })
}

fn apply(definition: &mut Function, options: FunctionOptions) {
    fn set<T>(field: &mut T, given: Option<T>) {
        if let Some(value) = given {
            *field = value;
        }
    }
    if options.replace_secret_ids {
        definition.secret_ids.clear();
    }
    if options.replace_volume_mounts {
        definition.volume_mounts.clear();
    }
    definition.secret_ids.extend(options.secret_ids);
    definition.volume_mounts.extend(options.volume_mounts);
    definition.mount_ids.extend(options.mount_ids);
    if let Some(given) = options.resources {
        apply_resources(definition.resources.get_or_insert_default(), given);
    }
    set(&mut definition.retry_policy, options.retry_policy.map(Some));
    set(&mut definition.timeout_secs, options.timeout_secs);
    set(&mut definition.batch_max_size, options.batch_max_size);
    set(&mut definition.batch_linger_ms, options.batch_linger_ms);
    if let Some(most) = options.max_concurrent_inputs {
        definition.max_concurrent_inputs = most;
        definition.target_concurrent_inputs = options.target_concurrent_inputs.unwrap_or(0);
    }
    let scaling = definition.autoscaler_settings.get_or_insert_default();
    set(
        &mut scaling.max_containers,
        options.concurrency_limit.map(Some),
    );
    set(
        &mut scaling.buffer_containers,
        options.buffer_containers.map(Some),
    );
    set(
        &mut scaling.scaledown_window,
        options.task_idle_timeout_secs.map(Some),
    );
}

/// `cpu=`, `memory=` and `gpu=` each replace their own part, a limit with its request.
fn apply_resources(resources: &mut Resources, given: Resources) {
    if given.milli_cpu > 0 {
        (resources.milli_cpu, resources.milli_cpu_max) = (given.milli_cpu, given.milli_cpu_max);
    }
    if given.memory_mb > 0 {
        (resources.memory_mb, resources.memory_mb_max) = (given.memory_mb, given.memory_mb_max);
    }
    if given.gpu_config.as_ref().is_some_and(|gpu| gpu.count > 0) {
        resources.gpu_config = given.gpu_config;
    }
}

pub(super) fn runtime(definition: &Function) -> RuntimeRequest {
    runtime::request(&definition.runtime, definition.resources.as_ref(), &[])
}

fn template(definition: Function) -> Template {
    let runtime = runtime(&definition);
    let resources = definition.resources.unwrap_or_default();
    let dependencies = definition.object_dependencies.into_iter();
    Template {
        image_id: definition.image_id,
        mount_ids: definition.mount_ids,
        secret_ids: definition.secret_ids,
        volumes: decode::volume_mounts(definition.volume_mounts),
        resources: decode::resources(&resources),
        runtime,
        skip_thread_variables: resources.skip_num_threads_env_vars,
        block_network: definition.block_network,
        dependency_ids: dependencies.map(|each| each.object_id).collect(),
    }
}

fn limits(definition: &Function) -> Limits {
    let timeout = decode::seconds(definition.timeout_secs).unwrap_or(Limits::default().timeout);
    let max_jobs = definition.max_concurrent_inputs.max(1) as usize;
    let target = definition.target_concurrent_inputs as usize;
    Limits {
        timeout,
        startup_timeout: decode::seconds(definition.startup_timeout_secs).unwrap_or(timeout),
        is_single_use: definition.single_use_containers || definition.max_inputs == 1,
        max_jobs,
        target_jobs: if target == 0 {
            max_jobs
        } else {
            target.min(max_jobs)
        },
        batch_size: definition.batch_max_size.max(1) as usize,
        batch_wait: Duration::from_millis(definition.batch_linger_ms),
    }
}

/// Older SDKs send these beside the autoscaler's settings, under other names.
pub(super) fn scaling(definition: &Function) -> Scaling {
    let mut scaling = Scaling::default();
    let older = AutoscalerSettings {
        min_containers: Some(definition.warm_pool_size),
        max_containers: Some(definition.concurrency_limit),
        buffer_containers: Some(definition.experimental_buffer_containers),
        scaledown_window: Some(definition.task_idle_timeout_secs),
        ..Default::default()
    };
    rescale(&mut scaling, older);
    rescale(
        &mut scaling,
        definition.autoscaler_settings.unwrap_or_default(),
    );
    scaling
}

pub(super) fn rescale(scaling: &mut Scaling, given: AutoscalerSettings) {
    let count = |given: Option<u32>, old| given.map_or(old, |count| count as usize);
    let most = count(given.max_containers, scaling.max_containers.unwrap_or(0));
    *scaling = Scaling {
        min_containers: count(given.min_containers, scaling.min_containers),
        max_containers: Some(most).filter(|most| *most > 0),
        buffer_containers: count(given.buffer_containers, scaling.buffer_containers),
        idle_timeout: (given.scaledown_window.and_then(decode::seconds))
            .unwrap_or(scaling.idle_timeout),
    };
}

fn retries(policy: FunctionRetryPolicy) -> Retries {
    Retries {
        count: policy.retries,
        first_delay: Duration::from_millis(policy.initial_delay_ms.into()),
        longest_delay: Duration::from_millis(policy.max_delay_ms.into()),
        backoff: policy.backoff_coefficient,
    }
}

fn schedule(schedule: &Schedule) -> Result<Option<functions::Schedule>> {
    let decoded = schedule.schedule_oneof.as_ref().map(|kind| match kind {
        ScheduleOneof::Cron(cron) => functions::Schedule::cron(&cron.cron_string, &cron.timezone),
        ScheduleOneof::Period(period) => {
            let days = 7.0 * f64::from(period.weeks) + f64::from(period.days);
            let minutes =
                (days * 24.0 + f64::from(period.hours)) * 60.0 + f64::from(period.minutes);
            let months = 12 * i64::from(period.years) + i64::from(period.months);
            functions::Schedule::period(months, minutes * 60.0 + f64::from(period.seconds))
        }
    });
    decoded.transpose()
}

pub(super) fn web(
    own: Option<&WebhookConfig>,
    methods: &BTreeMap<String, MethodDefinition>,
) -> BTreeMap<String, WebSettings> {
    let of_methods = methods
        .iter()
        .map(|(name, each)| (&**name, each.webhook_config.as_ref()));
    let settings = |(method, config): (&str, Option<&WebhookConfig>)| {
        let config = config.filter(|config| config.r#type != 0)?;
        let settings = WebSettings {
            label: decode::given(config.requested_suffix.clone()),
            dev_suffix: decode::given(config.ephemeral_suffix.clone()),
            requires_proxy_auth: config.requires_proxy_auth,
        };
        Some((method.to_owned(), settings))
    };
    of_methods.chain([("", own)]).filter_map(settings).collect()
}
