//! Where each setting's value came from.

/// Why a setting has its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SettingSource {
    /// Nobody chose it.
    Default,
    /// Nobody chose it, and the host supplied a default of its own.
    Inherited,
    /// Somebody chose it, even if it equals the default.
    Set,
}

/// The origins of up to 32 settings, by their place in their struct.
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
