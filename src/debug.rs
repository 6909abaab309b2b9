//! `Debug` for handles, whose fields are too large or too private to print.

/// Implements `Debug` with the values that identify a handle, under the given names.
macro_rules! impl_debug {
    ($type:ident, |$this:pat_param| { $($name:ident: $value:expr),* $(,)? }) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($name), &$value))*
                    .finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use impl_debug;
