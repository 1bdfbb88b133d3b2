//! Requests stay bytes, so that the field table sees them before they are decoded.

use bytes::{Buf, Bytes};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

type Encode = dyn FnOnce(&mut EncodeBuf) -> Result<(), prost::EncodeError> + Send;

/// A message of any type.
pub(super) struct Reply(Box<Encode>);

impl Reply {
    pub fn new(message: impl prost::Message + 'static) -> Self {
        Self(Box::new(move |out| {
            out.reserve(message.encoded_len());
            message.encode(out)
        }))
    }

    pub fn encoded(bytes: Bytes) -> Self {
        Self(Box::new(move |out| {
            bytes::BufMut::put(out, bytes);
            Ok(())
        }))
    }
}

pub(super) struct Raw;

impl Codec for Raw {
    type Encode = Reply;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Reply;
    type Error = Status;

    fn encode(&mut self, reply: Reply, out: &mut EncodeBuf) -> Result<(), Status> {
        reply.0(out).map_err(|error| Status::resource_exhausted(error.to_string()))
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(input.copy_to_bytes(input.remaining())))
    }
}
