//! The certificates for a `rediss://` address.

use std::path::Path;

use redis::{Client, ClientTlsConfig, ConnectionInfo, TlsCertificates};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::dsn::has_tls;
use crate::error::Error;
use crate::options::StoreOptions;

/// The files of `--state-ca`, `--state-cert` and `--state-key`, as they were at the start.
pub struct Certificates(TlsCertificates);

impl Certificates {
    pub fn read(options: &StoreOptions) -> Result<Self, Error> {
        let identity = options.state_identity.as_ref().map(|(chain, key)| {
            Ok::<_, Error>(ClientTlsConfig {
                client_cert: read_pem::<CertificateDer>(chain, "certificate")?,
                client_key: read_pem::<PrivateKeyDer>(key, "private key without a passphrase")?,
            })
        });
        let authorities = options.state_ca.as_deref();
        let authorities = authorities.map(|path| read_pem::<CertificateDer>(path, "certificate"));
        Ok(Self(TlsCertificates {
            client_tls: identity.transpose()?,
            root_cert: authorities.transpose()?,
        }))
    }

    /// Certificates for an address without TLS are an error, since the operator expects TLS.
    pub fn apply(&self, server: ConnectionInfo) -> Result<ConnectionInfo, Error> {
        if !has_tls(&server) {
            let are_given = self.0.root_cert.is_some() || self.0.client_tls.is_some();
            return (!are_given).then_some(server).ok_or(Error::NoTls);
        }
        // The library takes the process's provider. This fails only if one is installed already.
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        let client = Client::build_with_tls(server, self.0.clone())
            .map_err(|cause| Error::unusable("--state-ca or --state-cert", cause))?;
        Ok(client.get_connection_info().clone())
    }
}

/// The whole file, which must hold a `T`. The parser's own errors may quote a line of a key.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<u8>, Error> {
    let bytes = std::fs::read(path).map_err(|cause| Error::unusable(path.display(), cause))?;
    match T::from_pem_slice(&bytes) {
        Ok(_) => Ok(bytes),
        Err(_) => Err(Error::unusable(
            path.display(),
            format!("it holds no PEM {what}"),
        )),
    }
}
