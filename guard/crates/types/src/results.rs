//! What a policy asks to have done to a result.

/// The default leaves a result as the server sent it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResultRules {
    /// The most bytes of JSON that a tool's result may have.
    pub max_size: Option<u32>,
    pub redacts: bool,
}

impl ResultRules {
    /// The least `max_size`, which leaves room for the note that says what was cut.
    pub const MIN_SIZE: u32 = 1024;

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Rules that ask for all that either does.
    pub fn and(self, other: Self) -> Self {
        Self {
            max_size: self.max_size.into_iter().chain(other.max_size).min(),
            redacts: self.redacts || other.redacts,
        }
    }
}
