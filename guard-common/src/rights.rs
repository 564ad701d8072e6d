use core::fmt;
use core::ops::BitOr;

/// What a domain may do to a target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Rights(u32);

impl Rights {
    pub const NONE: Self = Self(0);
    /// Look at the process through /proc: maps, environ, links.
    pub const INSPECT: Self = Self(1);
    /// Read its memory.
    pub const READ: Self = Self(2);
    /// Attach to it, write its memory, take its descriptors.
    pub const CONTROL: Self = Self(4);
    /// Send it signals.
    pub const SIGNAL: Self = Self(8);
    pub const ALL: Self = Self(15);

    const NAMED: [(&'static str, Self); 4] = [
        ("inspect", Self::INSPECT),
        ("read", Self::READ),
        ("control", Self::CONTROL),
        ("signal", Self::SIGNAL),
    ];

    /// The right that policies and `--rights` spell as `name`; `all` is every right.
    pub fn named(name: &str) -> Option<Self> {
        let mut known = Self::NAMED.into_iter().chain([("all", Self::ALL)]);
        known.find_map(|(spelling, right)| (spelling == name).then_some(right))
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        Self::NAMED
            .into_iter()
            .filter_map(move |(name, right)| self.contains(right).then_some(name))
    }

    pub const fn bits(self) -> u32 {
        self.0
    }

    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Adds what these rights cannot be used without, or give in any case.
    pub const fn implied(self) -> Self {
        if self.contains(Self::CONTROL) {
            Self::ALL
        } else if self.contains(Self::READ) {
            Self(self.0 | Self::INSPECT.0)
        } else {
            self
        }
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, name) in self.names().enumerate() {
            if position > 0 {
                formatter.write_str(",")?;
            }
            formatter.write_str(name)?;
        }
        Ok(())
    }
}
