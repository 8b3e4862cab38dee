//! Write-behind against write-through, where a commit takes 1.2 ms.

use std::sync::Arc;
use std::time::Duration;

use crate::lab::{Lab, WARM_UP, map};
use crate::load::{Batch, Load};
use crate::report::{Contest, Measure};
use crate::sample::Sample;

pub const NAME: &str = "write-behind";
pub const TITLE: &str = "Increments of 1,000 rows, 1.2 ms commit";

const MODES: [&str; 2] = ["write-behind", "write-through"];
const PREFIX: &str = "item:";
const ROWS: u64 = 1000;

pub async fn run(lab: &Lab) -> Contest {
    lab.create_items(ROWS, 100).await;
    lab.slow_commits(true).await;
    let contestants =
        lab.interleave(&MODES, async |nth, length| turn(lab, MODES[nth], length).await).await;
    lab.slow_commits(false).await;
    Contest { title: TITLE, measure: Measure::Rate, contestants }
}

async fn turn(lab: &Lab, mode: &str, length: Duration) -> Sample {
    let maps = map(PREFIX, r#"string = "visits""#).replace("write-through", mode);
    let deployment = lab.deploy(&maps, &[]).await;
    let requests = Arc::new(|batch: &mut Batch| {
        batch.keyed("INCR", PREFIX, fastrand::u64(..ROWS), &[]);
        true
    });
    let load = Load { connections: 50, pipeline: 1, requests, expects_nil: false };
    let processes = lab.processes(Some(&deployment.proxy.process), &deployment.redis);
    load.run(deployment.proxy.address(), WARM_UP, processes).await;
    load.run(deployment.proxy.address(), length, processes).await
}
