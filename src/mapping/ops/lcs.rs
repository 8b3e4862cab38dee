//! LCS, the longest common subsequence of two strings.

use super::call::{Call, ErrorLine, MAX_ALLOCATION, OpResult, SYNTAX, unchanged};
use super::value::Value;

/// Bytes that are consecutive in both strings.
struct Run {
    starts: [usize; 2],
    len: usize,
}

pub fn lcs(call: &mut Call) -> OpResult {
    let keys = call.keys;
    let string = |nth| match keys.value(nth) {
        None => Ok(&b""[..]),
        Some(Value::String(value)) => Ok(&value[..]),
        Some(Value::Hash(_)) => Err("ERR The specified keys must contain string values"),
    };
    let (a, b) = (string(0)?, string(1)?);
    let (mut indexes, mut only_len, mut with_len, mut min_len) = (false, false, false, 0);
    let mut positions = 3..call.args.len();
    while let Some(position) = positions.next() {
        let is = |word| call.args.is(position, word);
        if is("idx") {
            indexes = true;
        } else if is("len") {
            only_len = true;
        } else if is("withmatchlen") {
            with_len = true;
        } else if is("minmatchlen") {
            min_len = call.integer(positions.next().ok_or(SYNTAX)?)?;
        } else {
            return Err(SYNTAX.into());
        }
    }
    if indexes && only_len {
        return Err("ERR If you want both the length and indexes, please just use IDX.".into());
    }
    let mut runs = common_runs(a, b)?;
    let total = runs.iter().map(|run| run.len).sum();
    if only_len {
        call.count(total);
    } else if indexes {
        runs.retain(|run| run.len as i64 >= min_len);
        call.out.map(2);
        call.out.bulk(b"matches");
        call.out.array(runs.len());
        runs.iter().for_each(|run| write_run(call, run, with_len));
        call.out.bulk(b"len");
        call.count(total);
    } else {
        let pieces = runs.iter().rev().map(|run| &a[run.starts[0]..][..run.len]);
        call.out.bulk(&pieces.collect::<Vec<_>>().concat());
    }
    unchanged()
}

fn write_run(call: &mut Call, run: &Run, with_len: bool) {
    call.out.array(2 + usize::from(with_len));
    for start in run.starts {
        call.out.array(2);
        call.count(start);
        call.count(start + run.len - 1);
    }
    if with_len {
        call.count(run.len);
    }
}

/// The subsequence, last run first. Among several as long, it is the one that Redis picks.
fn common_runs(a: &[u8], b: &[u8]) -> Result<Vec<Run>, ErrorLine> {
    let width = b.len() + 1;
    let cells = width.saturating_mul(a.len() + 1);
    if cells > MAX_ALLOCATION / size_of::<u32>() {
        return Err(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len".into()
        );
    }
    let mut longest = vec![0u32; cells];
    for (i, left) in a.iter().enumerate() {
        for (j, right) in b.iter().enumerate() {
            let diagonal = i * width + j;
            longest[diagonal + width + 1] = match left == right {
                true => longest[diagonal] + 1,
                false => longest[diagonal + 1].max(longest[diagonal + width]),
            };
        }
    }
    let (mut i, mut j, mut runs) = (a.len(), b.len(), Vec::new());
    while i > 0 && j > 0 {
        let backward = a[..i].iter().rev().zip(b[..j].iter().rev());
        let len = backward.take_while(|(left, right)| left == right).count();
        if len > 0 {
            i -= len;
            j -= len;
            runs.push(Run { starts: [i, j], len });
        } else if longest[(i - 1) * width + j] > longest[i * width + j - 1] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    Ok(runs)
}
