//! Builds rustls configurations from PEM files.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use crate::config::{ConfigError, ListenerTls};

/// How far a server's certificate is checked. The path holds the authorities; `None` means the
/// system's.
pub enum Verify<'a> {
    Nothing,
    Chain(Option<&'a Path>),
    ChainAndName(Option<&'a Path>),
}

/// For libraries that take the process's default, which rustls cannot always choose by itself.
pub fn install_provider() {
    let _ = provider().install_default();
}

#[expect(deprecated, reason = "the replication client is built on ring")]
fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

fn unsupported(error: rustls::Error) -> ConfigError {
    ConfigError::new(format!("this build has no usable TLS version: {error}"))
}

/// `identity` is the paths of a client certificate and of its key.
pub fn client_config(
    verify: Verify,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig, ConfigError> {
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .map_err(unsupported)?;
    let any_name = |roots| {
        Arc::new(AnyName { roots, algorithms: provider().signature_verification_algorithms })
    };
    let builder = match verify {
        Verify::Nothing => builder.dangerous().with_custom_certificate_verifier(any_name(None)),
        Verify::Chain(file) => {
            builder.dangerous().with_custom_certificate_verifier(any_name(Some(authorities(file)?)))
        }
        Verify::ChainAndName(file) => builder.with_root_certificates(authorities(file)?),
    };
    let Some((cert, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(certificates(cert)?, private_key(key)?)
        .map_err(|error| mismatch(cert, key, &error))
}

pub fn server_config(tls: &ListenerTls) -> Result<ServerConfig, ConfigError> {
    let verifier = match &tls.client_ca_file {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(file) => WebPkiClientVerifier::builder_with_provider(
            authorities(Some(file))?.into(),
            provider().into(),
        )
        .build()
        .map_err(|error| unusable(file, "certificate", error))?,
    };
    ServerConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .map_err(unsupported)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(&tls.cert_file)?, private_key(&tls.key_file)?)
        .map_err(|error| mismatch(&tls.cert_file, &tls.key_file, &error))
}

fn authorities(file: Option<&Path>) -> Result<RootCertStore, ConfigError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    match file {
        _ if !roots.is_empty() => Ok(roots),
        Some(file) => Err(unusable(file, "certificate", "none is valid")),
        None => Err(ConfigError::new(
            "this system has no certificate authorities; install ca-certificates, or name a file \
             with `redis.ca_file` or sslrootcert"
                .to_owned(),
        )),
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(chain) if chain.is_empty() => Err(unusable(file, "certificate", "none found")),
        read => read.map_err(|error| unusable(file, "certificate", error)),
    }
}

fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, ConfigError> {
    PrivateKeyDer::from_pem_file(file).map_err(|error| unusable(file, "private key", error))
}

fn unusable(file: &Path, content: &str, cause: impl Display) -> ConfigError {
    ConfigError::new(format!(
        "{}: cannot read a {content}: {cause}; supply a readable, unencrypted PEM file",
        file.display()
    ))
}

fn mismatch(cert: &Path, key: &Path, cause: &rustls::Error) -> ConfigError {
    ConfigError::new(format!(
        "{}: cannot be used with {}: {cause}; supply an X.509 v3 certificate and its own key",
        cert.display(),
        key.display()
    ))
}

/// libpq's weaker modes: `verify-ca` with roots, `require` and `prefer` without.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
