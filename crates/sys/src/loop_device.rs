use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::checked;

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;

/// The kernel's `loop_config`, with the fields that stay zero run together.
#[repr(C)]
struct LoopConfig {
    backing_fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

/// A block device over a file. The kernel frees it once it is dropped and no longer mounted.
pub struct LoopDevice {
    path: PathBuf,
    _held_open: File,
}

impl LoopDevice {
    pub fn attach(backing: &File) -> io::Result<Self> {
        let control = File::open("/dev/loop-control")?;
        let config = LoopConfig {
            backing_fd: backing.as_raw_fd() as u32,
            block_size: 0,
            before_flags: [0; 13],
            flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
            after_flags: [0; 30],
        };
        let mut tries_left = 256;
        loop {
            // SAFETY: this request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let device = File::options().read(true).write(true).open(&path)?;
            // SAFETY: `config` has the size and layout that this request reads.
            match checked(unsafe {
                libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config)
            }) {
                // Someone else took the device between the two requests.
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) && tries_left > 0 => {
                    tries_left -= 1;
                }
                result => {
                    return result.map(|_| Self {
                        path,
                        _held_open: device,
                    });
                }
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

const _: () = assert!(size_of::<LoopConfig>() == 304);
