//! Races between two proxies, each forced into one order.

mod contention;
mod loads;
mod local_cache;
mod outages;
mod standby;
mod writes;
