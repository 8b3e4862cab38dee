//! Races between two proxies, each forced into one order.

mod blind;
mod contention;
mod foreign_values;
mod instants;
mod large_values;
mod leases;
mod loads;
mod local_cache;
mod outages;
mod standby;
mod watches;
mod writes;
