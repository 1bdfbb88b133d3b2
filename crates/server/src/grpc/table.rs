//! The table of declared methods, and the dispatch of a call to one.

use std::collections::HashMap;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use prost::{Message, Name};
use tonic::Streaming;

use super::codec::Reply;
use super::idempotent::ReplyCache;
use super::method::{Method, Replies, Signature};
use super::{Call, RpcError, RpcResult, Service, faults, fields};

/// The messages of a client's stream.
pub(crate) type RequestStream<Q> = BoxStream<'static, RpcResult<Q>>;

#[derive(Default)]
pub(crate) struct Rpcs {
    methods: Vec<Method>,
    /// Indexes into `methods`. The V1 and V2 names of a call share one.
    by_path: HashMap<String, usize>,
    /// Prefixes of the methods that are not served, each with what the user is told.
    refusals: Vec<(&'static str, &'static str)>,
    replies: ReplyCache,
}

impl Rpcs {
    /// Declares a call that is harmless to repeat. The handler is dropped at any await if the
    /// client goes away.
    pub fn unary<Q, R, F>(
        &mut self,
        service: Service,
        names: &[&str],
        handler: fn(Call, Q) -> F,
    ) -> &mut Method
    where
        Q: Name + Default + 'static,
        R: Name + 'static,
        F: Future<Output = RpcResult<R>> + Send + 'static,
    {
        self.add(
            service,
            names,
            unary::<Q, R>(),
            move |call, requests| async move {
                let request = Q::decode(receive(&call, requests).await?)?;
                Ok(one(Reply::new(handler(call, request).await?)))
            },
        )
    }

    /// Declares a call that must take effect once. The handler runs to its end whatever the client
    /// does, and a retry gets the first reply.
    pub fn idempotent<Q, R, F>(
        &mut self,
        service: Service,
        names: &[&str],
        handler: fn(Call, Q) -> F,
    ) -> &mut Method
    where
        Q: Name + Default + 'static,
        R: Name + 'static,
        F: Future<Output = RpcResult<R>> + Send + 'static,
    {
        self.add(
            service,
            names,
            unary::<Q, R>(),
            move |call, requests| async move {
                let bytes = receive(&call, requests).await?;
                let work = handler(call.clone(), Q::decode(bytes.clone())?);
                let work = async { Ok(Message::encode_to_vec(&work.await?).into()) };
                let reply = call.server().rpcs.replies.run(&call, &bytes, work.boxed());
                Ok(one(Reply::encoded(reply.await?)))
            },
        )
    }

    /// Declares a call with a stream of replies.
    pub fn server_streaming<Q, R, S, F>(
        &mut self,
        service: Service,
        names: &[&str],
        handler: fn(Call, Q) -> F,
    ) -> &mut Method
    where
        Q: Name + Default + 'static,
        R: Name + 'static,
        S: Stream<Item = RpcResult<R>> + Send + 'static,
        F: Future<Output = RpcResult<S>> + Send + 'static,
    {
        let signature = Signature {
            streams_replies: true,
            ..unary::<Q, R>()
        };
        self.add(
            service,
            names,
            signature,
            move |call, requests| async move {
                let request = Q::decode(receive(&call, requests).await?)?;
                let replies = handler(call, request).await?;
                Ok(replies.map_ok(Reply::new).err_into().boxed())
            },
        )
    }

    /// Declares a call with a stream of requests. Neither `fields/` nor fault rules apply to it.
    pub fn client_streaming<Q, R, F>(
        &mut self,
        service: Service,
        names: &[&str],
        handler: fn(Call, RequestStream<Q>) -> F,
    ) -> &mut Method
    where
        Q: Name + Default + 'static,
        R: Name + 'static,
        F: Future<Output = RpcResult<R>> + Send + 'static,
    {
        let signature = Signature {
            streams_requests: true,
            ..unary::<Q, R>()
        };
        self.add(
            service,
            names,
            signature,
            move |call, requests| async move {
                let requests = requests.map(|bytes| Ok(Q::decode(bytes?)?)).boxed();
                Ok(one(Reply::new(handler(call, requests).await?)))
            },
        )
    }

    /// Declares a feature that is not served, by the prefixes of its methods' names. `feature`
    /// completes the sentence "sandlot does not support".
    pub fn refuse(&mut self, prefixes: &[&'static str], feature: &'static str) {
        self.refusals
            .extend(prefixes.iter().map(|prefix| (*prefix, feature)));
    }

    fn add<F>(
        &mut self,
        service: Service,
        names: &[&str],
        signature: Signature,
        handler: impl Fn(Call, Streaming<Bytes>) -> F + Send + Sync + 'static,
    ) -> &mut Method
    where
        F: Future<Output = RpcResult<Replies>> + Send + 'static,
    {
        let index = self.methods.len();
        for name in names {
            let path = format!("/{}/{name}", service.name());
            let earlier = self.by_path.insert(path, index);
            debug_assert!(earlier.is_none(), "{name} is declared twice");
        }
        let handler = Box::new(move |call, requests| handler(call, requests).boxed());
        self.methods.push(Method::new(service, signature, handler));
        &mut self.methods[index]
    }

    pub(super) fn find(&self, path: &str) -> Option<&Method> {
        Some(&self.methods[*self.by_path.get(path)?])
    }

    pub(super) async fn dispatch(
        &self,
        call: &Call,
        requests: Streaming<Bytes>,
    ) -> RpcResult<Replies> {
        let method = call.declaration();
        let method = method.ok_or_else(|| self.not_served(call.method()))?;
        (method.handler)(call.clone(), requests).await
    }

    fn not_served(&self, method: &str) -> RpcError {
        let mut refusals = self.refusals.iter();
        RpcError::unsupported(
            match refusals.find(|(prefix, _)| method.starts_with(prefix)) {
                Some((_, feature)) => {
                    format!("sandlot does not support {feature}. ({method:.100})")
                }
                None => format!(
                    "sandlot does not serve {method:.100}. It stands in for Sandboxes and what they need."
                ),
            },
        )
    }
}

fn unary<Q: Name, R: Name>() -> Signature {
    Signature {
        request: Q::full_name,
        reply: R::full_name,
        streams_requests: false,
        streams_replies: false,
    }
}

/// Reads the call's one request, and applies the field table and the fault rules to it.
async fn receive(call: &Call, mut requests: Streaming<Bytes>) -> RpcResult<Bytes> {
    let request = requests
        .message()
        .await?
        .ok_or_else(|| RpcError::invalid("The call has no request."))?;
    // Left unread, the end of the request would make the stream end with a reset.
    if requests.message().await?.is_some() {
        return Err(RpcError::invalid("The call has more than one request."));
    }
    fields::apply(call, &request)?;
    faults::apply(call, &request).await?;
    Ok(request)
}

fn one(reply: Reply) -> Replies {
    stream::iter([Ok(reply)]).boxed()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use prost_reflect::{Kind, MessageDescriptor};
    use sandlot_proto::client::{SandboxWaitRequest, SandboxWaitResponse, TaskListRequest};

    use super::*;
    use crate::grpc::Access;
    use crate::grpc::wire::{METHODS, POOL};

    /// Whether `reader` has every field that `writer` can hold. V1 and V2 often have twin messages.
    fn reads(reader: &MessageDescriptor, writer: &MessageDescriptor) -> bool {
        reader == writer
            || writer.fields().all(|written| {
                reader.get_field(written.number()).is_some_and(|read| {
                    (read.name(), read.cardinality()) == (written.name(), written.cardinality())
                        && match (read.kind(), written.kind()) {
                            (Kind::Message(read), Kind::Message(written)) => reads(&read, &written),
                            (read, written) => read == written,
                        }
                })
            })
    }

    fn mismatches(rpcs: &Rpcs) -> BTreeSet<&str> {
        let message = |name: fn() -> String| POOL.get_message_by_name(&name()).unwrap();
        let fits = |path: &&String| {
            let handler = &rpcs.find(path).unwrap().signature;
            METHODS.get(*path).is_some_and(|described| {
                reads(&message(handler.request), &described.input())
                    && reads(&described.output(), &message(handler.reply))
                    && handler.streams_requests == described.is_client_streaming()
                    && handler.streams_replies == described.is_server_streaming()
            })
        };
        let paths = rpcs.by_path.keys();
        paths
            .filter(|path| !fits(path))
            .map(|path| &**path)
            .collect()
    }

    fn names(rpcs: &Rpcs, is_wanted: impl Fn(&str, &Method) -> bool) -> BTreeSet<&str> {
        let paths = rpcs.by_path.keys();
        paths
            .filter(|path| is_wanted(path, rpcs.find(path).unwrap()))
            .filter_map(|path| path.rsplit('/').next())
            .collect()
    }

    #[test]
    fn every_method_of_the_protos_is_declared_with_a_handler_of_its_types() {
        let rpcs = crate::rpc::all();
        let undeclared = METHODS.keys().filter(|path| rpcs.find(path).is_none());
        assert_eq!(Vec::from_iter(undeclared), [""; 0]);
        assert_eq!(mismatches(&rpcs), BTreeSet::new());
    }

    #[test]
    fn a_wrong_name_request_reply_or_kind_is_noticed() {
        async fn wait(_: Call, _: SandboxWaitRequest) -> RpcResult<SandboxWaitResponse> {
            unreachable!()
        }
        async fn list(_: Call, _: TaskListRequest) -> RpcResult<SandboxWaitResponse> {
            unreachable!()
        }
        async fn upload(_: Call, _: RequestStream<SandboxWaitRequest>) -> RpcResult<()> {
            unreachable!()
        }
        let mut rpcs = Rpcs::default();
        rpcs.unary(Service::Client, &["SandboxWait"], wait);
        assert_eq!(mismatches(&rpcs), BTreeSet::new());
        rpcs.unary(Service::Client, &["SandboxAwait", "SandboxCreate"], wait);
        rpcs.unary(Service::Client, &["TaskList"], list);
        rpcs.client_streaming(Service::Client, &["SandboxWaitV2"], upload);
        assert_eq!(mismatches(&rpcs).len(), 4);
        assert_eq!(names(&rpcs, |_, it| it.access != Access::Owner).len(), 0);
    }

    #[test]
    fn containers_reach_no_control_call_and_restricted_ones_only_their_own_work() {
        let rpcs = crate::rpc::all();
        let is_open = |path: &str, method: &Method| {
            path.contains(Service::Control.name()) && method.access != Access::Owner
        };
        assert_eq!(names(&rpcs, is_open), BTreeSet::new());
        let own_work = [
            "BlobCreate",
            "BlobGet",
            "ContainerHeartbeat",
            "ContainerHello",
            "FunctionCallGetDataIn",
            "FunctionCallPutDataOut",
            "FunctionGetDynamicConcurrency",
            "FunctionGetInputs",
            "FunctionPutOutputs",
            "TaskResult",
            "VolumeCommit",
        ];
        let allowed = names(&rpcs, |_, method| method.access.admits_restricted());
        assert_eq!(allowed, own_work.into());
    }
}
