//! Why counts or pins cannot be kept.

/// `store` is a file's path or a server's address, never with a password.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An outage, which may end by itself. Only this one lets calls through in the open fail mode.
    #[error("{store} is unavailable: {cause}")]
    Unavailable { store: String, cause: String },
    /// It lasts until the operator corrects something.
    #[error("{store} cannot be used: {cause}")]
    Unusable { store: String, cause: String },
    #[error("{store} is damaged: {cause}; restore it, or remove it to start afresh")]
    Damaged { store: String, cause: String },
    #[error("{store} has format {found}, which is newer than this guard; upgrade guard")]
    Newer { store: String, found: u64 },
    #[error("{store} refused the password; correct it in --state-dsn")]
    Unauthorised { store: String },
    #[error(
        "--state-dsn is not of the form redis[s]://[USER:PASSWORD@]HOST[:PORT][/DB] or redis+unix:///PATH"
    )]
    BadAddress,
    #[error(
        "--state-dsn is not of the form redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…]\
         /MASTER[/DB][?[sentinel_user=USER&]sentinel_password=PASSWORD]"
    )]
    BadSentinelAddress,
    #[error(
        "guard always verifies the server's certificate; \
         remove #insecure from --state-dsn, and name the server's CA with --state-ca"
    )]
    Unverified,
    #[error(
        "--state-ca and --state-cert are for TLS; \
         start --state-dsn with rediss:// or rediss+sentinel://"
    )]
    NoTls,
}

impl Error {
    pub(crate) fn unavailable(store: impl ToString, cause: impl ToString) -> Self {
        let (store, cause) = (store.to_string(), cause.to_string());
        Self::Unavailable { store, cause }
    }

    pub(crate) fn unusable(store: impl ToString, cause: impl ToString) -> Self {
        let (store, cause) = (store.to_string(), cause.to_string());
        Self::Unusable { store, cause }
    }

    pub(crate) fn damaged(store: impl ToString, cause: impl ToString) -> Self {
        let (store, cause) = (store.to_string(), cause.to_string());
        Self::Damaged { store, cause }
    }
}
