//! Several of gloo's addresses, or of NCCL's ids, as one value in the store.

use serde_bytes::{ByteBuf, Bytes};

use crate::checkin::wire;

/// Empty if there are no entries.
pub fn pack<'a>(entries: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Vec<u8> {
    let squeezed = entries.map(|(key, value)| (Bytes::new(key), ByteBuf::from(squeeze(value))));
    match Vec::from_iter(squeezed) {
        none if none.is_empty() => Vec::new(),
        entries => wire::encode(&entries),
    }
}

/// Reads the value at the start of `bytes`. gloo parses its addresses without bounds checks, so a
/// damaged one must stop here.
pub fn unpack(bytes: &[u8]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let entries: Vec<(ByteBuf, ByteBuf)> = wire::decode("", bytes).ok()?;
    let expanded = |(key, value): (ByteBuf, ByteBuf)| Some((key.into_vec(), expand(&value)?));
    entries.into_iter().map(expanded).collect()
}

/// An address is mostly zeros. Each run of them becomes one zero and the run's length.
fn squeeze(value: &[u8]) -> Vec<u8> {
    let mut squeezed = Vec::new();
    for run in value.chunk_by(|a, b| (*a == 0) == (*b == 0)) {
        match run[0] {
            0 => squeezed.extend(run.chunks(255).flat_map(|zeros| [0, zeros.len() as u8])),
            _ => squeezed.extend(run),
        }
    }
    squeezed
}

fn expand(squeezed: &[u8]) -> Option<Vec<u8>> {
    let (mut value, mut bytes) = (Vec::with_capacity(256), squeezed.iter());
    while let Some(&byte) = bytes.next() {
        let count = if byte == 0 { *bytes.next()? } else { 1 };
        value.resize(value.len() + usize::from(count), byte);
    }
    Some(value)
}
