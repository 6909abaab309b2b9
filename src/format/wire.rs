//! The primitives of every format: fixed-width numbers, varints, byte strings, options and lists.
//!
//! [`Put`] writes them and [`Reader`] reads them. A struct that is only a sequence of such fields
//! declares them once, with [`wire_struct!`], so its encoder and decoder cannot disagree.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::{DecodeError, DecodeResult};
use crate::config::TopicId;

/// Appends values to a buffer.
pub(crate) trait Put {
    fn put<T: Wire>(&mut self, value: &T);
    fn put_varint(&mut self, value: u64);
    fn put_u64(&mut self, value: u64);
    /// Writes the length as a varint, then the bytes.
    fn put_bytes(&mut self, bytes: &[u8]);

    /// Writes 0 for `None`, or 1 and the value.
    fn put_option<T>(&mut self, value: Option<T>, put: impl FnOnce(&mut Self, T)) {
        self.put_varint(value.is_some().into());
        if let Some(value) = value {
            put(self, value);
        }
    }

    /// Writes the count, then each item.
    fn put_list<I: IntoIterator<IntoIter: ExactSizeIterator>>(
        &mut self,
        items: I,
        mut put: impl FnMut(&mut Self, I::Item),
    ) {
        let items = items.into_iter();
        self.put_varint(items.len() as u64);
        items.for_each(|item| put(self, item));
    }
}

impl Put for Vec<u8> {
    fn put<T: Wire>(&mut self, value: &T) {
        value.write(self);
    }

    #[inline]
    fn put_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_u64(&mut self, value: u64) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// Reads values from the start of a slice.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn get<T: Wire>(&mut self) -> DecodeResult<T> {
        T::read(self)
    }

    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> DecodeResult<&'a [u8]> {
        self.0.split_off(..len).ok_or(DecodeError::Truncated)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> DecodeResult<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> DecodeResult<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> DecodeResult<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> DecodeResult<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline(always)]
    pub(crate) fn varint(&mut self) -> DecodeResult<u64> {
        let (value, len) = match *self.0 {
            [byte, ..] if byte < 0x80 => (byte.into(), 1),
            _ => long_varint(self.0).ok_or(DecodeError::Truncated)?,
        };
        self.0 = &self.0[len..];
        Ok(value)
    }

    /// A varint that must fit a smaller type.
    #[inline]
    pub(crate) fn number<T: TryFrom<u64>>(&mut self) -> DecodeResult<T> {
        T::try_from(self.varint()?).map_err(|_| DecodeError::Malformed("a number is too large"))
    }

    /// A varint below 2⁶³, as every offset and count is.
    pub(crate) fn offset(&mut self) -> DecodeResult<u64> {
        self.number::<i64>().map(|offset| offset as u64)
    }

    pub(crate) fn flag(&mut self) -> DecodeResult<bool> {
        self.varint().map(|value| value != 0)
    }

    pub(crate) fn bytes(&mut self) -> DecodeResult<&'a [u8]> {
        let len = self.number()?;
        self.take(len)
    }

    pub(crate) fn text(&mut self) -> DecodeResult<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| DecodeError::Malformed("text is not UTF-8"))
    }

    pub(crate) fn option<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> DecodeResult<T>,
    ) -> DecodeResult<Option<T>> {
        self.flag()?.then(|| read(self)).transpose()
    }

    /// The collection grows as items are read, so a false count allocates nothing.
    pub(crate) fn list<T, C: FromIterator<T>>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> DecodeResult<T>,
    ) -> DecodeResult<C> {
        (0..self.varint()?).map(|_| read(self)).collect()
    }
}

fn long_varint(bytes: &[u8]) -> Option<(u64, usize)> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((value, index + 1));
        }
    }
    None
}

/// Fails with [`DecodeError::Malformed`] unless the condition holds.
#[inline]
pub(crate) fn require(holds: bool, what: &'static str) -> DecodeResult<()> {
    if holds { Ok(()) } else { Err(DecodeError::Malformed(what)) }
}

/// A type with a stored form. `As` selects another form of a type that has several.
pub(crate) trait Wire<As = ()>: Sized {
    fn write(&self, out: &mut Vec<u8>);
    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self>;
}

/// Stores a `u64` as eight bytes, which suits a random number.
pub(super) struct Fixed;
/// Stores a `u64` as a varint of any size. Its default form must be below 2⁶³.
pub(super) struct Unbounded;

/// Implements [`Wire`] from a pair of expressions.
macro_rules! wire_value {
    (
        $type:ty $(as $form:ty)?,
        |$out:ident, $value:ident| $write:expr,
        |$reader:ident| $read:expr
    ) => {
        impl $crate::format::wire::Wire$(<$form>)? for $type {
            fn write(&self, $out: &mut Vec<u8>) {
                let $value = self;
                $write;
            }

            fn read($reader: &mut $crate::format::wire::Reader<'_>) -> super::DecodeResult<Self> {
                $read
            }
        }
    };
}

/// Implements [`Wire`] for a struct from its fields, in stored order. A field under `skip` is not
/// stored, and decodes as its default. `check` validates the decoded struct.
macro_rules! wire_struct {
    (
        $type:ident { $($field:ident $(as $form:ty)?),* $(,)? }
        $(skip $($skipped:ident),+)? $(check |$value:ident| $check:block)?
    ) => {
        #[allow(unused_parens, reason = "they make `()` of a missing form")]
        const _: () = {
            use $crate::format::wire::{Wire, wire_value};
            wire_value!($type, |out, value| {
                $(Wire::<($($form)?)>::write(&value.$field, out);)*
            }, |reader| {
                let decoded = Self {
                    $($field: Wire::<($($form)?)>::read(reader)?,)*
                    $($($skipped: Default::default(),)+)?
                };
                $(let $value = &decoded; $check?;)?
                Ok(decoded)
            });
        };
    };
}
pub(super) use {wire_struct, wire_value};

wire_value!(u64, |out, n| out.put_varint(*n), |reader| reader.offset());
wire_value!(u64 as Unbounded, |out, n| out.put_varint(*n), |reader| reader.varint());
wire_value!(u64 as Fixed, |out, n| out.put_u64(*n), |reader| reader.u64());
wire_value!(u32, |out, n| out.put_varint((*n).into()), |reader| reader.number());
wire_value!(u16, |out, n| out.put_varint((*n).into()), |reader| reader.number());
wire_value!((), |_out, _unit| {}, |_reader| Ok(()));
wire_value!(bool, |out, flag| out.push((*flag).into()), |reader| reader.flag());
wire_value!(String, |out, text| out.put_bytes(text.as_bytes()), |reader| Ok(reader.text()?.into()));
wire_value!(Bytes, |out, it| out.put_bytes(it), |reader| Ok(reader.bytes()?.to_vec().into()));
wire_value!(TopicId, |out, id| out.extend(id.0.to_le_bytes()), |reader| {
    Ok(Self(u128::from_le_bytes(reader.array()?)))
});
// Signed numbers are zigzag-encoded.
wire_value!(i64, |out, n| out.put_varint(((n << 1) ^ (n >> 63)) as u64), |reader| {
    reader.varint().map(|n| (n >> 1) as i64 ^ -((n & 1) as i64))
});

impl<As, T: Wire<As>> Wire<As> for Option<T> {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_option(self.as_ref(), |out, value| value.write(out));
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        reader.option(T::read)
    }
}

impl<As, T: Wire<As>> Wire<As> for Range<T> {
    fn write(&self, out: &mut Vec<u8>) {
        self.start.write(out);
        self.end.write(out);
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        Ok(T::read(reader)?..T::read(reader)?)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn write(&self, out: &mut Vec<u8>) {
        out.put(&self.0);
        out.put(&self.1);
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        Ok((reader.get()?, reader.get()?))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_list(self, Put::put);
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        reader.list(T::read)
    }
}

/// `As` applies to the keys.
impl<As, K: Wire<As> + Ord, V: Wire> Wire<As> for BTreeMap<K, V> {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_list(self, |out, (key, value)| {
            key.write(out);
            out.put(value);
        });
    }

    fn read(reader: &mut Reader<'_>) -> DecodeResult<Self> {
        reader.list(|reader| Ok((K::read(reader)?, reader.get()?)))
    }
}
