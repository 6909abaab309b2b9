//! Where each setting's value came from.

/// Why a setting has its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Nobody chose it.
    Default,
    /// Nobody chose it, and the host supplied a default of its own.
    Inherited,
    /// Somebody chose it, even if it equals the default.
    Set,
}

/// The origins of up to 32 settings, by their place in their struct.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origins {
    inherited: u32,
    set: u32,
}

impl Origins {
    pub(super) const CAPACITY: usize = u32::BITS as usize;

    pub(super) fn get(self, index: usize) -> Origin {
        if self.set >> index & 1 == 1 {
            Origin::Set
        } else if self.inherited >> index & 1 == 1 {
            Origin::Inherited
        } else {
            Origin::Default
        }
    }

    pub(super) fn put(&mut self, index: usize, origin: Origin) {
        let others = !(1 << index);
        self.inherited = self.inherited & others | u32::from(origin == Origin::Inherited) << index;
        self.set = self.set & others | u32::from(origin == Origin::Set) << index;
    }
}
