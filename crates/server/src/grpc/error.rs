//! From errors to gRPC statuses. No lasting failure gets a code that the SDKs retry.

use sandlot_core::Error;
use tonic::{Code, Status};

/// The text travels in a header, and clients drop a connection whose headers are too large.
const MAX_TEXT_BYTES: usize = 2500;

pub(crate) type RpcResult<T> = Result<T, RpcError>;

#[derive(Debug, Clone)]
pub(crate) struct RpcError(Status);

impl RpcError {
    pub fn invalid(text: impl Into<String>) -> Self {
        Error::Invalid(text.into()).into()
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Error::NotFound(text.into()).into()
    }

    pub fn unsupported(text: impl Into<String>) -> Self {
        Error::Unsupported(text.into()).into()
    }
}

/// It is cut here, because a refusal may be remembered for a retry.
impl From<Status> for RpcError {
    fn from(status: Status) -> Self {
        let text = status.message();
        if text.len() <= MAX_TEXT_BYTES {
            return Self(status);
        }
        let start = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        Self(Status::new(status.code(), format!("{start}…")))
    }
}

impl From<RpcError> for Status {
    fn from(RpcError(status): RpcError) -> Self {
        status
    }
}

impl From<Error> for RpcError {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NotFound(_) => Code::NotFound,
            Error::AlreadyExists(_) => Code::AlreadyExists,
            Error::Conflict(_) | Error::Failed(_) => Code::FailedPrecondition,
            Error::Exhausted(_) => Code::ResourceExhausted,
            Error::Unsupported(_) => Code::Unimplemented,
            Error::Injected(code, _) => Code::from(*code as i32),
        };
        Status::new(code, error.to_string()).into()
    }
}

impl From<sandlot_content::Error> for RpcError {
    fn from(error: sandlot_content::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<sandlot_net::Error> for RpcError {
    fn from(error: sandlot_net::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<prost::DecodeError> for RpcError {
    fn from(error: prost::DecodeError) -> Self {
        Self::invalid(format!("The request is malformed: {error}"))
    }
}
