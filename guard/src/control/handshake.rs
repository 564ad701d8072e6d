//! The first two lines of a connection.

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::Sha256;
use subtle::ConstantTimeEq;

use super::{Error, Request, VERSION};

pub(super) type Secret = [u8; 32];
pub(super) const SECRET_NAME: &str = "guard-control";

#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub v: u32,
    /// The guard's descriptor that holds the secret.
    #[serde(default)]
    pub secret_fd: i32,
    #[serde(default)]
    pub nonce: String,
}

/// The secret itself never crosses a socket, which a backend might have planted.
#[derive(Serialize, Deserialize)]
pub(super) struct Signed {
    v: u32,
    proof: String,
    request: Box<RawValue>,
}

impl Signed {
    pub fn new(secret: &Secret, nonce: &str, request: &Request) -> serde_json::Result<Self> {
        let request = serde_json::value::to_raw_value(request)?;
        Ok(Self {
            v: VERSION,
            proof: proof(secret, nonce, &request).unwrap_or_default(),
            request,
        })
    }

    /// The request in `line`, if the holder of `secret` sent it in answer to `nonce`.
    pub fn open(line: &[u8], secret: &Secret, nonce: &str) -> Result<Request, Error> {
        let malformed = |_| Error::Refused("the request is malformed or unknown".to_owned());
        let signed: Self = serde_json::from_slice(line).map_err(malformed)?;
        if signed.v != VERSION {
            return Err(Error::Version(signed.v));
        }
        let genuine = proof(secret, nonce, &signed.request)
            .is_some_and(|proof| proof.as_bytes().ct_eq(signed.proof.as_bytes()).into());
        if !genuine {
            let why = "the request is not signed with this guard's secret";
            return Err(Error::Refused(why.to_owned()));
        }
        serde_json::from_str(signed.request.get()).map_err(malformed)
    }
}

fn proof(secret: &Secret, nonce: &str, request: &RawValue) -> Option<String> {
    let signer = Hmac::<Sha256>::new_from_slice(secret).ok()?;
    let signed = signer.chain_update(format!("{nonce}\n{}", request.get()));
    Some(hex::encode(signed.finalize().into_bytes()))
}
