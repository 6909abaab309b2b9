//! Settings, as typed fields that can also be set by their Kafka-style names.
//!
//! The [`settings!`] macro declares the structs in [`store`] and [`topic`]. [`value`] and [`units`]
//! parse and print values. [`tuning`] holds internal constants, which are not settings.

mod properties;
mod store;
mod topic;
mod tuning;
mod units;
mod value;

pub use properties::Properties;
pub(crate) use properties::check_properties;
pub use store::{GroupNames, StoreConfig};
pub use topic::{CleanupPolicy, Compression, Durability, Routing, TopicConfig, TopicId};
pub(crate) use topic::{MAX_OPEN_QUEUES, millis};
pub(crate) use tuning::Tuning;
pub use units::{parse_duration, parse_size};

use crate::error::Result;

/// Why a setting has its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SettingSource {
    /// The library's default.
    Default,
    /// A default that the host supplied.
    Inherited,
    /// It was set explicitly, even if to the default.
    Set,
}

/// Access by name to a struct of settings, for storing and loading it.
pub(crate) trait Settings {
    /// Each named setting, with its value and where that came from.
    fn entries(&self) -> Vec<(&'static str, String, SettingSource)>;

    /// Sets a setting from one of the [`entries`](Self::entries).
    fn restore(&mut self, name: &str, value: &str, source: SettingSource) -> Result<()>;
}

/// Trims a name, and strips the plus sign with which RocketMQ marks an attribute that is being set.
fn trim_name(name: &str) -> &str {
    name.trim().trim_start_matches('+')
}

/// Declares a struct of settings. Each gets a field, a builder method, a name and a default.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $config:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr $(, $name:literal as $form:ty)?;)*
        }
    ) => {
        use $crate::config::SettingSource;

        $(#[$meta])*
        ///
        /// Two are equal when their values are, whichever of them [were set](Self::is_set).
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct $config {
            $($(#[$doc])* $(#[doc = concat!("\n\nNamed `", $name, "`.")])? pub $field: $type,)*
            pub(crate) sources: SettingSources,
        }

        #[allow(non_camel_case_types)]
        enum Field {
            $($field,)*
        }

        /// The source of each setting, indexed by `Field`.
        type SettingSources = [SettingSource; [$(Field::$field,)*].len()];

        impl Default for $config {
            fn default() -> Self {
                let sources = std::array::from_fn(|_| SettingSource::Default);
                Self { $($field: $default,)* sources }
            }
        }

        impl PartialEq for $config {
            fn eq(&self, other: &Self) -> bool {
                $(self.$field == other.$field)&&*
            }
        }

        impl $config {
            const NAMES: &[&str] = &[$($($name,)?)*];

            $(
                #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
                #[must_use]
                pub fn $field(mut self, value: $type) -> Self {
                    self.$field = value;
                    self.sources[Field::$field as usize] = SettingSource::Set;
                    self
                }
            )*

            /// Changes one setting by its name. Sizes and times take units, as in `64MiB` and
            /// `10s`. Ranges are checked when the settings are put to use.
            pub fn set(&mut self, name: &str, value: &str) -> $crate::error::Result<()> {
                $crate::config::Settings::restore(self, name, value, SettingSource::Set)
            }

            /// Gives a setting its default again, and forgets that it was set.
            pub fn unset(&mut self, name: &str) -> $crate::error::Result<()> {
                match $crate::config::trim_name(name) {
                    $($($name => {
                        self.$field = Self::default().$field;
                        self.sources[Field::$field as usize] = SettingSource::Default;
                    })?)*
                    _ => return Err($crate::config::value::unknown_name(name, Self::NAMES)),
                }
                Ok(())
            }

            /// Whether somebody chose this setting's value: with [`set`](Self::set) or a builder
            /// method, even to the default, or by assigning its field another value.
            pub fn is_set(&self, name: &str) -> bool {
                match $crate::config::trim_name(name) {
                    $($($name => self.sources()[Field::$field as usize] == SettingSource::Set,)?)*
                    _ => false,
                }
            }

            /// Takes what is set in `defaults` for the settings that still have the library's
            /// default here. They do not count as set. This is for a host with its own defaults.
            #[must_use]
            pub fn with_defaults(mut self, defaults: Self) -> Self {
                let (own, offered) = (self.sources(), defaults.sources());
                $(
                    let index = Field::$field as usize;
                    let is_default = own[index] == SettingSource::Default;
                    if is_default && offered[index] == SettingSource::Set {
                        self.$field = defaults.$field;
                        self.sources[index] = SettingSource::Inherited;
                    }
                )*
                self
            }

            /// Every named setting with its value, in the form that [`set`](Self::set) takes.
            pub fn settings(&self) -> Vec<(&'static str, String)> {
                let entries = $crate::config::Settings::entries(self).into_iter();
                entries.map(|(name, value, _)| (name, value)).collect()
            }

            /// Applies `change`. An inherited setting whose field it assigns counts as set.
            pub(crate) fn changed_by<E>(
                self,
                change: impl FnOnce(&mut Self) -> $crate::error::Result<(), E>,
            ) -> $crate::error::Result<Self, E> {
                let mut next = Self { sources: self.sources(), ..self };
                change(&mut next)?;
                $(
                    let index = Field::$field as usize;
                    let sources = [self.sources[index], next.sources[index]];
                    if sources == [SettingSource::Inherited; 2] && next.$field != self.$field {
                        next.sources[index] = SettingSource::Set;
                    }
                )*
                Ok(next)
            }

            /// The source of each setting. Assigning a field records nothing, so a value that
            /// differs from the default counts as set.
            fn sources(&self) -> SettingSources {
                let (mut sources, defaults) = (self.sources, Self::default());
                $(
                    let index = Field::$field as usize;
                    if sources[index] == SettingSource::Default && self.$field != defaults.$field {
                        sources[index] = SettingSource::Set;
                    }
                )*
                sources
            }
        }

        impl $crate::config::Settings for $config {
            fn entries(&self) -> Vec<(&'static str, String, SettingSource)> {
                use $crate::config::value::ValueFormat;
                let sources = self.sources();
                vec![$($(($name, <$form>::format(&self.$field), sources[Field::$field as usize]),)?)*]
            }

            fn restore(
                &mut self, name: &str, value: &str, source: SettingSource,
            ) -> $crate::error::Result<()> {
                use $crate::config::value::{ValueFormat, bad_value, unknown_name};
                match $crate::config::trim_name(name) {
                    $($($name => {
                        self.$field = <$form>::parse(value.trim())
                            .ok_or_else(|| bad_value($name, value, &<$form>::expected()))?;
                        self.sources[Field::$field as usize] = source;
                    })?)*
                    _ => return Err(unknown_name(name, Self::NAMES)),
                }
                Ok(())
            }
        }
    };
}
use settings;
