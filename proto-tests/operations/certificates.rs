//! A private certificate authority.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::ServerName;
use throughline::net::tls::{self, Verify};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::harness::{Client, Scratch};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    scratch: Scratch,
    pub file: String,
}

/// The paths of a certificate and its key.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, name);
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let scratch = Scratch::new();
        let file = scratch.write("ca.pem", issuer.pem()).display().to_string();
        Self { issuer, scratch, file }
    }

    /// `name` is a host for a server, or a role for a client.
    pub fn issue(&self, name: &str) -> Identity {
        let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        let key = KeyPair::generate().unwrap();
        let cert = parameters.signed_by(&key, &self.issuer).unwrap();
        let write = |suffix, pem| {
            self.scratch.write(&format!("{name}.{suffix}"), pem).display().to_string()
        };
        Identity { cert: write("pem", cert.pem()), key: write("key", key.serialize_pem()) }
    }

    /// Connects to a server that this authority must have certified.
    pub async fn connect(
        &self,
        address: SocketAddr,
        identity: Option<&Identity>,
    ) -> io::Result<Client> {
        let identity = identity.map(|identity| (identity.cert.as_ref(), identity.key.as_ref()));
        let config = tls::client_config(Verify::ChainAndName(Some(self.file.as_ref())), identity);
        let connector = TlsConnector::from(Arc::new(config.unwrap()));
        let socket = TcpStream::connect(address).await?;
        Ok(Client::over(connector.connect(ServerName::from(address.ip()), socket).await?))
    }
}

impl Identity {
    pub fn replace_with(&self, other: &Self) {
        fs::copy(&other.cert, &self.cert).unwrap();
        fs::copy(&other.key, &self.key).unwrap();
    }
}
