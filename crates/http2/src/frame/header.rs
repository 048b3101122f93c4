//! The nine bytes that start every frame.

use crate::stream_id::StreamId;

pub(crate) const HEADER_BYTES: usize = 9;

pub(super) const ACK: u8 = 0x1;
pub(super) const END_STREAM: u8 = 0x1;
pub(super) const END_HEADERS: u8 = 0x4;
pub(super) const PADDED: u8 = 0x8;
pub(super) const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FrameType(u8);

impl FrameType {
    pub(super) const DATA: Self = Self(0x0);
    pub(super) const HEADERS: Self = Self(0x1);
    pub(super) const PRIORITY: Self = Self(0x2);
    pub(super) const RST_STREAM: Self = Self(0x3);
    pub(super) const SETTINGS: Self = Self(0x4);
    pub(super) const PUSH_PROMISE: Self = Self(0x5);
    pub(super) const PING: Self = Self(0x6);
    pub(super) const GOAWAY: Self = Self(0x7);
    pub(super) const WINDOW_UPDATE: Self = Self(0x8);
    pub(super) const CONTINUATION: Self = Self(0x9);
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FrameHeader {
    pub(super) payload_bytes: usize,
    pub(super) frame_type: FrameType,
    pub(super) flags: u8,
    pub(super) stream_id: StreamId,
}

impl FrameHeader {
    pub(super) fn decode(bytes: &[u8; HEADER_BYTES]) -> Self {
        let [length @ .., frame_type, flags, _, _, _, _] = *bytes;
        let [_, _, _, _, _, stream_id @ ..] = *bytes;
        Self {
            payload_bytes: u32::from_be_bytes([0, length[0], length[1], length[2]]) as usize,
            frame_type: FrameType(frame_type),
            flags,
            stream_id: StreamId::from_wire(u32::from_be_bytes(stream_id)),
        }
    }

    pub(super) fn encode(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..3].copy_from_slice(&(self.payload_bytes as u32).to_be_bytes()[1..]);
        bytes[3] = self.frame_type.0;
        bytes[4] = self.flags;
        bytes[5..].copy_from_slice(&u32::from(self.stream_id).to_be_bytes());
        bytes
    }

    pub(super) fn has_flag(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}
