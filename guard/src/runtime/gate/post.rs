//! Posts JSON to an address that the operator configured. Redirects are not followed.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Uri};
use http_body_util::Full;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::crypto::ring;

const PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];

pub(super) struct Poster {
    url: Uri,
    client: Client<hyper_rustls::HttpsConnector<HttpConnector>, Full<Bytes>>,
}

/// The errors never quote `url`, whose path is often a secret.
pub(super) fn parse_url(url: &str) -> Result<Uri, String> {
    let url: Uri = url.parse().map_err(|error| format!("{error}"))?;
    match (url.scheme_str(), url.authority()) {
        (_, Some(authority)) if authority.as_str().contains('@') => {
            Err("it must not hold a user or password".to_owned())
        }
        (Some("http" | "https"), Some(_)) => Ok(url),
        _ => Err("it must start with http:// or https://".to_owned()),
    }
}

impl Poster {
    pub fn new(url: &str) -> Result<Self, String> {
        let url = parse_url(url)?;
        let mut roots = rustls::RootCertStore::empty();
        if url.scheme_str() == Some("https") {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let config = rustls::ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let builder = HttpsConnectorBuilder::new().with_tls_config(config);
        let connector = builder.https_or_http().enable_http1().build();
        let client = Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { url, client })
    }

    /// Tries three times.
    pub async fn post(&self, headers: &HeaderMap, body: Bytes) -> Result<(), String> {
        for pause in PAUSES {
            if self.attempt(headers, body.clone()).await.is_ok() {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
        }
        self.attempt(headers, body).await
    }

    async fn attempt(&self, headers: &HeaderMap, body: Bytes) -> Result<(), String> {
        let mut request = http::Request::new(Full::new(body));
        *request.method_mut() = http::Method::POST;
        *request.uri_mut() = self.url.clone();
        *request.headers_mut() = headers.clone();
        let json = HeaderValue::from_static("application/json");
        request.headers_mut().insert(CONTENT_TYPE, json);
        match tokio::time::timeout(PATIENCE, self.client.request(request)).await {
            Ok(Ok(response)) if response.status().is_success() => Ok(()),
            Ok(Ok(response)) => Err(format!("it answered {}", response.status())),
            Ok(Err(error)) => Err(format!("{:#}", anyhow::Error::new(error))),
            Err(_) => Err("it did not answer".to_owned()),
        }
    }
}
