//! The entries of a SETTINGS frame.

pub(crate) const SETTING_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    pub(crate) id: u16,
    pub(crate) value: u32,
}

impl Setting {
    pub(crate) const HEADER_TABLE_SIZE: u16 = 0x1;
    pub(crate) const ENABLE_PUSH: u16 = 0x2;
    pub(crate) const MAX_CONCURRENT_STREAMS: u16 = 0x3;
    pub(crate) const INITIAL_WINDOW_SIZE: u16 = 0x4;
    pub(crate) const MAX_FRAME_SIZE: u16 = 0x5;
    pub(crate) const MAX_HEADER_LIST_SIZE: u16 = 0x6;

    pub(crate) fn decode(bytes: &[u8; SETTING_BYTES]) -> Self {
        let [id_high, id_low, value @ ..] = *bytes;
        Self { id: u16::from_be_bytes([id_high, id_low]), value: u32::from_be_bytes(value) }
    }
}
