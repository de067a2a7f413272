//! Interleaves the runs of several configurations, so that drift in machine speed favours none.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Calls `run` on each configuration once per round, rotating the order by one each round. Returns
/// the results in the order of `configs`. Shows a progress bar on a terminal.
pub fn run_interleaved<C, T>(
    label: &str,
    configs: &[C],
    rounds: usize,
    mut run: impl FnMut(&C) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let progress = ProgressBar::new((rounds * configs.len()) as u64)
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")?)
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear);
    progress.tick();
    let mut results: Vec<Vec<T>> = configs.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for offset in 0..configs.len() {
            let index = (round + offset) % configs.len();
            results[index].push(run(&configs[index])?);
            progress.inc(1);
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_rotates_each_round() {
        let mut order = String::new();
        let results = run_interleaved("", &['a', 'b', 'c'], 3, |&name| {
            order.push(name);
            Ok(order.len())
        });
        assert_eq!(order, "abcbcacab");
        assert_eq!(results.unwrap()[0], [1, 6, 8]);
    }
}
