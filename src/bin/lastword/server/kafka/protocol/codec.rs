//! The protocol's primitive types, and the macro that builds structures out of them.
//!
//! No allocation is sized by a number from the wire: a length is checked against the bytes that
//! are there, and an array grows as its elements decode.

use bytes::{Buf, Bytes};

/// The most array elements in one request. An element can take one byte on the wire and a hundred
/// in memory, so the size of a request does not bound them enough.
const MAX_ELEMENTS: usize = 1 << 17;
const MAX_STRING_BYTES: usize = i16::MAX as usize;
/// The estimated bytes for one array element: decoded, while it is handled, and in the response.
const ELEMENT_FOOTPRINT: usize = 384;
/// A string is decoded, and may be echoed in a response that is then encoded.
const STRING_COPIES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("it ends in the middle of a field")]
    Truncated,
    #[error("a length or a variable-length number is out of range")]
    OutOfRange,
    #[error("a required field is null")]
    Null,
    #[error("a string is not UTF-8")]
    NotUtf8,
    #[error("it has more than {MAX_ELEMENTS} array elements")]
    TooManyElements,
    #[error("{0} is no isolation level")]
    UnknownIsolationLevel(i8),
    #[error("version {version} of API {key} is not supported")]
    Unsupported { key: i16, version: i16 },
}

/// Takes an unsigned base-128 number from the front of `bytes`.
pub fn take_varint(bytes: &mut impl Buf) -> Result<u64, DecodeError> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.try_get_u8().map_err(|_| DecodeError::Truncated)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(DecodeError::OutOfRange)
}

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The estimated bytes of a decoded request and of its response, by what the request holds.
pub fn footprint(elements: usize, string_bytes: usize) -> usize {
    (1 + elements) * ELEMENT_FOOTPRINT + string_bytes * STRING_COPIES
}

/// How wide a length is in a version that is not flexible.
#[derive(Clone, Copy)]
enum Width {
    Short,
    Long,
}

/// The undecoded rest of a frame.
pub struct WireReader {
    rest: Bytes,
    pub version: i16,
    flexible: bool,
    elements_left: usize,
    string_bytes: usize,
}

impl WireReader {
    pub fn new(rest: Bytes, version: i16, flexible: bool) -> Self {
        Self { rest, version, flexible, elements_left: MAX_ELEMENTS, string_bytes: 0 }
    }

    /// The estimated bytes of what was decoded and of its response, without the frame.
    pub fn footprint(&self) -> usize {
        footprint(MAX_ELEMENTS - self.elements_left, self.string_bytes)
    }

    pub fn finish(self) -> Bytes {
        self.rest
    }

    /// Skips tagged fields, all of which are optional by the protocol's rules.
    pub fn skip_tags(&mut self) -> Result<(), DecodeError> {
        self.tagged_fields(|_, _| Ok(()))
    }

    /// Calls `decode` with each field's tag, and with a reader that ends where the field does.
    pub fn tagged_fields(
        &mut self,
        mut decode: impl FnMut(u64, &mut Self) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        if self.flexible {
            for _ in 0..take_varint(&mut self.rest)? {
                let tag = take_varint(&mut self.rest)?;
                let size = take_varint(&mut self.rest)?;
                let after = self.rest.split_off(self.available(size)?);
                let decoded = decode(tag, self);
                self.rest = after;
                decoded?;
            }
        }
        Ok(())
    }

    /// A count of bytes, or of elements that take at least a byte each. `None` is null.
    fn length(&mut self, width: Width) -> Result<Option<usize>, DecodeError> {
        let length = match width {
            _ if self.flexible => take_varint(&mut self.rest)?.checked_sub(1),
            Width::Short => u64::try_from(i16::decode(self)?).ok(),
            Width::Long => u64::try_from(i32::decode(self)?).ok(),
        };
        length.map(|length| self.available(length)).transpose()
    }

    fn available(&self, length: u64) -> Result<usize, DecodeError> {
        let length = usize::try_from(length).ok();
        length.filter(|&length| length <= self.rest.len()).ok_or(DecodeError::Truncated)
    }
}

pub struct WireWriter {
    out: Vec<u8>,
    pub version: i16,
    flexible: bool,
}

impl WireWriter {
    pub fn new(version: i16, flexible: bool) -> Self {
        Self { out: Vec::new(), version, flexible }
    }

    pub fn finish(self) -> Vec<u8> {
        self.out
    }

    /// Writes an empty list of tagged fields.
    pub fn tags(&mut self) {
        self.tagged_fields(&[]);
    }

    /// The tags must ascend. A field that is `None` is left out.
    pub fn tagged_fields(&mut self, fields: &[(u64, Option<&dyn Wire>)]) {
        if self.flexible {
            let present = || fields.iter().filter_map(|(tag, value)| Some((*tag, (*value)?)));
            put_varint(&mut self.out, present().count() as u64);
            for (tag, value) in present() {
                let mut field = Self::new(self.version, true);
                value.encode(&mut field);
                put_varint(&mut self.out, tag);
                put_varint(&mut self.out, field.out.len() as u64);
                self.out.append(&mut field.out);
            }
        }
    }

    fn length(&mut self, width: Width, length: Option<usize>) {
        let length = length.map_or(-1, |length| length as i64);
        match width {
            _ if self.flexible => put_varint(&mut self.out, (length + 1) as u64),
            Width::Short => (length as i16).encode(self),
            Width::Long => (length as i32).encode(self),
        }
    }
}

/// A value with an encoding in Kafka's protocol.
pub trait Wire {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError>
    where
        Self: Sized;

    fn encode(&self, writer: &mut WireWriter);
}

macro_rules! numbers {
    ($($type:ty: $get:ident),*) => {$(
        impl Wire for $type {
            fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
                reader.rest.$get().map_err(|_| DecodeError::Truncated)
            }

            fn encode(&self, writer: &mut WireWriter) {
                writer.out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}
numbers!(i8: try_get_i8, i16: try_get_i16, i32: try_get_i32, i64: try_get_i64);
numbers!(u128: try_get_u128, f64: try_get_f64);

impl Wire for bool {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        Ok(i8::decode(reader)? != 0)
    }

    fn encode(&self, writer: &mut WireWriter) {
        i8::from(*self).encode(writer);
    }
}

/// A structure that may be null. It is preceded by a byte, which is negative for null.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nullable<T>(pub Option<T>);

impl<T: Wire> Wire for Nullable<T> {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        (i8::decode(reader)? >= 0).then(|| T::decode(reader)).transpose().map(Self)
    }

    fn encode(&self, writer: &mut WireWriter) {
        self.0.as_ref().map_or(-1_i8, |_| 1).encode(writer);
        if let Some(value) = &self.0 {
            value.encode(writer);
        }
    }
}

/// A value that is preceded by its length. A negative length means null.
trait LengthPrefixed: Sized {
    const WIDTH: Width;

    fn decode_content(reader: &mut WireReader, length: usize) -> Result<Self, DecodeError>;

    fn encode_with_length(&self, writer: &mut WireWriter);
}

impl<T: LengthPrefixed> Wire for T {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        Option::decode(reader)?.ok_or(DecodeError::Null)
    }

    fn encode(&self, writer: &mut WireWriter) {
        self.encode_with_length(writer);
    }
}

impl<T: LengthPrefixed> Wire for Option<T> {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        reader.length(T::WIDTH)?.map(|length| T::decode_content(reader, length)).transpose()
    }

    fn encode(&self, writer: &mut WireWriter) {
        match self {
            Some(value) => value.encode_with_length(writer),
            None => writer.length(T::WIDTH, None),
        }
    }
}

impl LengthPrefixed for String {
    const WIDTH: Width = Width::Short;

    fn decode_content(reader: &mut WireReader, length: usize) -> Result<Self, DecodeError> {
        if length > MAX_STRING_BYTES {
            return Err(DecodeError::OutOfRange);
        }
        reader.string_bytes += length;
        Self::from_utf8(reader.rest.split_to(length).to_vec()).map_err(|_| DecodeError::NotUtf8)
    }

    fn encode_with_length(&self, writer: &mut WireWriter) {
        // Truncated, because an error message may quote a name that has the maximum length.
        let longest = MAX_STRING_BYTES.min(self.len());
        let length = (0..=longest).rfind(|&end| self.is_char_boundary(end)).unwrap_or(0);
        writer.length(Self::WIDTH, Some(length));
        writer.out.extend_from_slice(&self.as_bytes()[..length]);
    }
}

impl LengthPrefixed for Bytes {
    const WIDTH: Width = Width::Long;

    fn decode_content(reader: &mut WireReader, length: usize) -> Result<Self, DecodeError> {
        Ok(reader.rest.split_to(length))
    }

    fn encode_with_length(&self, writer: &mut WireWriter) {
        writer.length(Self::WIDTH, Some(self.len()));
        // The extra capacity keeps the few bytes after a large field from reallocating it.
        writer.out.reserve(self.len() + 64);
        writer.out.extend_from_slice(self);
    }
}

impl<T: Wire> LengthPrefixed for Vec<T> {
    const WIDTH: Width = Width::Long;

    fn decode_content(reader: &mut WireReader, length: usize) -> Result<Self, DecodeError> {
        reader.elements_left =
            reader.elements_left.checked_sub(length).ok_or(DecodeError::TooManyElements)?;
        let mut elements = Self::new();
        for _ in 0..length {
            elements.push(T::decode(reader)?);
        }
        Ok(elements)
    }

    fn encode_with_length(&self, writer: &mut WireWriter) {
        writer.length(Self::WIDTH, Some(self.len()));
        for element in self {
            element.encode(writer);
        }
    }
}

/// Declares structures of the protocol. A field is `name: Type [versions] = default`: with no
/// versions it is in all of them, and in any other version it is not sent and has its default.
///
/// A structure may be followed by `tagged { tag => field, }`, in the order of the tags. Such a
/// field is sent only if it does not have its default.
macro_rules! schema {
    ($($(#[$meta:meta])* struct $name:ident $(<$element:ident>)? {
        $($field:ident: $type:ty $([$versions:pat])? $(= $default:expr)?,)*
    } $(tagged {
        $($tag:literal => $tagged:ident: $tagged_type:ty
            $([$tagged_versions:pat])? $(= $tagged_default:expr)?,)*
    })?)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name $(<$element>)? {
            $(pub $field: $type,)*
            $($(pub $tagged: $tagged_type,)*)?
        }

        impl $(<$element>)? Default for $name $(<$element>)? {
            fn default() -> Self {
                Self {
                    $($field: schema!(@default $($default)?),)*
                    $($($tagged: schema!(@default $($tagged_default)?),)*)?
                }
            }
        }

        impl $(<$element: Wire>)? Wire for $name $(<$element>)? {
            fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
                let mut this = Self::default();
                $(if schema!(@present reader $($versions)?) {
                    this.$field = Wire::decode(reader)?;
                })*
                reader.tagged_fields(|_tag, _reader| {
                    $($(if _tag == $tag && schema!(@present _reader $($tagged_versions)?) {
                        this.$tagged = Wire::decode(_reader)?;
                    })*)?
                    Ok(())
                })?;
                Ok(this)
            }

            fn encode(&self, writer: &mut WireWriter) {
                $(if schema!(@present writer $($versions)?) {
                    self.$field.encode(writer);
                })*
                writer.tagged_fields(&[$($({
                    let default: $tagged_type = schema!(@default $($tagged_default)?);
                    let is_sent = schema!(@present writer $($tagged_versions)?)
                        && self.$tagged != default;
                    ($tag, is_sent.then_some(&self.$tagged as &dyn Wire))
                },)*)?]);
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@present $codec:ident) => { true };
    (@present $codec:ident $versions:pat) => { matches!($codec.version, $versions) };
}
pub(super) use schema;

/// Declares requests as `Name = key, versions, first flexible version: Request => Response`.
macro_rules! apis {
    ($($api:ident = $key:literal, $versions:expr, $flexible:literal:
       $request:ident => $response:ident;)*) => {$(
        impl ApiRequest for $request {
            const API: Api = Api::$api;
            const KEY: i16 = $key;
            const VERSIONS: std::ops::RangeInclusive<i16> = $versions;
            const FIRST_FLEXIBLE: i16 = $flexible;
            type Response = $response;
        }
    )*};
}
pub(super) use apis;

/// The id of a topic. All zeros mean none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Uuid(pub u128);

impl Uuid {
    pub const NONE: Self = Self(0);
}

impl Wire for Uuid {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        u128::decode(reader).map(Self)
    }

    fn encode(&self, writer: &mut WireWriter) {
        self.0.encode(writer);
    }
}
