//! Where each setting's value came from.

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

/// The sources of up to 32 settings, by field index.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SettingSources {
    inherited: u32,
    set: u32,
}

impl SettingSources {
    pub(super) const CAPACITY: usize = u32::BITS as usize;

    pub(super) fn get(self, index: usize) -> SettingSource {
        if self.set >> index & 1 == 1 {
            SettingSource::Set
        } else if self.inherited >> index & 1 == 1 {
            SettingSource::Inherited
        } else {
            SettingSource::Default
        }
    }

    pub(super) fn put(&mut self, index: usize, origin: SettingSource) {
        let others = !(1 << index);
        self.inherited =
            self.inherited & others | u32::from(origin == SettingSource::Inherited) << index;
        self.set = self.set & others | u32::from(origin == SettingSource::Set) << index;
    }
}
