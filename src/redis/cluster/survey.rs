//! Asks the nodes how the Cluster is laid out.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};

use super::layout::Layout;
use super::report::NodeReport;
use crate::batch::Work;
use crate::config::Address;
use crate::redis::connection::Connector;
use crate::redis::{Connection, Link, Login, RedisError};

pub struct Survey {
    pub connector: Arc<Connector>,
    pub login: Login,
    pub tls: bool,
    pub seeds: Vec<Address>,
    pub layout: Arc<ArcSwapOption<Layout>>,
    /// Told when the layout differs from the one before.
    pub changes: watch::Sender<()>,
    pub known_nodes: Mutex<KnownNodes>,
}

#[derive(Default)]
pub struct KnownNodes {
    links: HashMap<Address, Link>,
    /// Who to ask when no primary answers.
    replicas: HashSet<Address>,
}

#[derive(Default)]
struct Answers {
    asked: HashSet<Address>,
    reports: Vec<NodeReport>,
    links: HashMap<Address, Link>,
    failure: Option<RedisError>,
}

impl Work for Survey {
    type Job = ();
    type Output = Result<Arc<Layout>, RedisError>;

    const MAX_WEIGHT: usize = usize::MAX;
    const MAX_SLOW: usize = 0;

    async fn run(&self, jobs: Vec<()>) -> Vec<Self::Output> {
        vec![self.survey().await; jobs.len()]
    }
}

impl Survey {
    async fn survey(&self) -> Result<Arc<Layout>, RedisError> {
        let (mut known_nodes, previous) = (self.known_nodes.lock().await, self.layout.load_full());
        let known = || previous.iter().flat_map(|layout| &layout.primaries);
        let mut answers = Answers::default();
        self.ask(
            known().map(|node| node.address.clone()).collect(),
            &mut known_nodes,
            &mut answers,
        )
        .await;
        if answers.reports.is_empty() {
            let others = self.seeds.iter().chain(&known_nodes.replicas).cloned().collect();
            self.ask(others, &mut known_nodes, &mut answers).await;
        }
        let answered = |reports: &[NodeReport], id: &str| {
            reports.iter().any(|report| report.is_self_reported && report.id == id)
        };
        let unasked = answers.reports.iter().filter(|report| {
            report.is_primary && !report.has_failed && !answered(&answers.reports, &report.id)
        });
        let unasked = unasked.map(|report| report.address(self.tls)).collect();
        self.ask(unasked, &mut known_nodes, &mut answers).await;

        let Answers { reports, links, failure, .. } = answers;
        known_nodes.links = links;
        let unserved = || RedisError::unavailable("no node of the Cluster serves a slot");
        let layout = Layout::new(&reports, self.tls, previous.as_deref());
        let layout = Arc::new(layout.ok_or_else(|| failure.unwrap_or_else(unserved))?);
        let replicas = reports.iter().filter(|report| !report.is_primary);
        known_nodes.replicas = replicas.map(|report| report.address(self.tls)).collect();
        self.layout.store(Some(layout.clone()));
        if previous.as_ref().is_some_and(|previous| previous.digest != layout.digest) {
            self.changes.send_replace(());
        }
        for node in known().filter(|node| layout.find(&node.report.id).is_none()) {
            tracing::warn!(address = %node.address, "a Redis node is no longer a primary");
            // A node that still answers redirects what it is sent, so its connections can stay.
            if !answered(&reports, &node.report.id) {
                node.moved.cancel();
            }
        }
        Ok(layout)
    }

    async fn ask(
        &self,
        addresses: HashSet<Address>,
        known_nodes: &mut KnownNodes,
        answers: &mut Answers,
    ) {
        let new = addresses.into_iter().filter(|address| answers.asked.insert(address.clone()));
        let asking = new.map(|address| {
            let link = known_nodes.links.remove(&address).filter(|link| !link.is_closed());
            self.ask_one(address, link)
        });
        for answer in join_all(asking.collect::<Vec<_>>()).await {
            match answer {
                Ok((address, link, reports)) => {
                    answers.links.insert(address, link);
                    answers.reports.extend(reports);
                }
                Err(error) => answers.failure = Some(error),
            }
        }
    }

    async fn ask_one(
        &self,
        address: Address,
        link: Option<Link>,
    ) -> Result<(Address, Link, Vec<NodeReport>), RedisError> {
        let link = match link {
            Some(link) => link,
            None => {
                let stream = self.connector.open(&address, &self.login).await?;
                Link::spawn(Connection::fixed(stream), self.connector.timeout, None)
            }
        };
        let reply = link.call(&["CLUSTER", "NODES"]).await?;
        let lines = reply.text().unwrap_or_default().lines();
        let reports = lines.filter_map(|line| NodeReport::parse(line, &address)).collect();
        Ok((address, link, reports))
    }
}
