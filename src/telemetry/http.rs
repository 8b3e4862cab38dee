//! The HTTP port.

use std::convert::Infallible;
use std::future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Accepting fails at once while descriptors are short, and would spin.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves `/metrics`, `/healthz` and `/readyz`, one request a connection, until dropped.
pub async fn serve_http(listener: TcpListener, metrics: PrometheusHandle, ready: Arc<AtomicBool>) {
    let mut connections = JoinSet::new();
    loop {
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (metrics, ready) = (metrics.clone(), ready.clone());
        let service = service_fn(move |request| {
            let response = respond(request.uri().path(), &metrics, ready.load(Ordering::Relaxed));
            future::ready(Ok::<_, Infallible>(response))
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
    }
}

fn respond(path: &str, metrics: &PrometheusHandle, ready: bool) -> Response<Full<Bytes>> {
    let (status, body) = match path {
        "/metrics" => (StatusCode::OK, metrics.render().into()),
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        "/readyz" if ready => (StatusCode::OK, "ready\n".into()),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n".into()),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let prometheus_text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, prometheus_text);
    response
}
