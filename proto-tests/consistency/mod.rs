//! Races between two proxies, each forced into one order.

mod blind;
mod contention;
mod loads;
mod local_cache;
mod outages;
mod standby;
mod writes;
