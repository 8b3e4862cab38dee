//! SORT and SWAPDB reach keys that they do not name.

use super::{converse, start_with_users};

#[tokio::test]
async fn sort_cannot_read_rows_past_their_map() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    converse(
        &mut client,
        "RPUSH ids 2 1 => :2
         SORT ids GET name:* => -ERR SORT's BY or GET could reach keys of the map 'name:<id>'...
         SORT_RO ids BY user:*->visits => -ERR SORT's BY or GET could reach keys of the map 'user:<id>'...
         SORT ids BY name:1* STORE out => -ERR SORT's BY or GET...
         SORT ids LIMIT 0 1 GET # GET * => -ERR SORT's BY or GET...
         SORT ids GET *:1 => -ERR SORT's BY or GET...
         MULTI => +OK
         SORT ids GET name:* => -ERR SORT's BY or GET...
         EXEC => -EXECABORT...
         MSET name:1:rank 2 name:2:rank 1 name:of:1 a 1_x b => +OK
         SORT ids BY name:*:rank GET # GET name:of:* GET *_x => *6 $1 2 $-1 $-1 $1 1 $1 a $1 b
         SELECT 1 => +OK
         SORT ids GET name:* => *0",
    )
    .await;
}

#[tokio::test]
async fn swapdb_cannot_bring_in_keys_that_a_map_would_delete() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    converse(
        &mut client,
        "SELECT 1 => +OK
         SET name:7 mine EX 1000 => +OK
         SWAPDB 1 0 => -ERR SWAPDB would bring in keys that match the map 'name:<id>'...
         SWAPDB 0 99 => -ERR DB index is out of range
         SWAPDB 1 2 => +OK
         SWAPDB 0 2 => -ERR SWAPDB would bring in...
         SWAPDB 0 1 => +OK
         SET name:8 mine => +OK
         SWAPDB 0 1 => -ERR SWAPDB would bring in...
         SELECT 2 => +OK
         GET name:7 => $4 mine",
    )
    .await;
}
