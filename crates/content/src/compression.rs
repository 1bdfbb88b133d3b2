use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";

/// Reads through gzip, zstd, bzip2 or xz, told apart by content since media types are often wrong.
pub fn decompress<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(10).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(256 << 10, io::Cursor::new(magic.clone()).chain(input));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        // The second form is a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(input))
        }
        _ if magic.starts_with(XZ_MAGIC) => Box::new(lzma_rust2::XzReader::new(input, true)),
        _ => Box::new(input),
    })
}

pub fn decompress_into(file: &Path, out: &mut impl Write) -> io::Result<()> {
    io::copy(&mut decompress(File::open(file)?)?, out).map(drop)
}
