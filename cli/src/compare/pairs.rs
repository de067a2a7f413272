//! Runs two programs concurrently on one core. The scheduler alternates them every few
//! milliseconds, so drift in machine speed cancels out of the ratio of their CPU times.
//!
//! This is unsuitable for threads that must run in parallel, and for wall time. macOS has no CPU
//! affinity, so there the two only run at the same time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

/// Calls `run` on both sides of each pair at once, with one pair on each core at a time. Every
/// other pair starts its second side first. `run` should start a process and wait for it, as
/// [`measure_unsampled`](crate::measure::measure_unsampled) does.
pub fn run_in_pairs<C: Sync, T: Send>(
    pairs: &[[C; 2]],
    run: impl Fn(&C) -> T + Sync,
) -> Vec<[T; 2]> {
    let indexed: Vec<_> = pairs.iter().enumerate().collect();
    run_one_per_core(&indexed, |&(pair_index, pair)| run_both_sides(pair, pair_index, &run))
}

/// Runs a single pair as [`run_in_pairs`] runs the one at `pair_index`.
pub fn run_pair<C: Sync, T: Send>(
    pair: &[C; 2],
    pair_index: usize,
    run: impl Fn(&C) -> T + Sync,
) -> [T; 2] {
    run_one_per_core(&[pair], |pair| run_both_sides(pair, pair_index, &run)).remove(0)
}

/// Starts the second side first if `pair_index` is odd. Returns the results in `pair`'s order.
fn run_both_sides<C: Sync, T: Send>(
    pair: &[C; 2],
    pair_index: usize,
    run: impl Fn(&C) -> T + Sync,
) -> [T; 2] {
    let first = pair_index % 2;
    let sides = [&pair[first], &pair[1 - first]];
    let mut results = run_staggered(&sides, Duration::ZERO, |side| run(side));
    [results.remove(first), results.remove(0)]
}

/// Calls `run` on each job from one thread for each core. The threads and processes that `run`
/// starts stay on that core. Returns the results in the jobs' order.
pub fn run_one_per_core<J: Sync, T: Send>(jobs: &[J], run: impl Fn(&J) -> T + Sync) -> Vec<T> {
    let cores = core_affinity::get_core_ids().expect("the system lists its cores");
    let next = AtomicUsize::new(0);
    let by_core = run_staggered(&cores, Duration::ZERO, |&core| {
        core_affinity::set_for_current(core);
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        turns.map_while(|index| Some((index, run(jobs.get(index)?)))).collect::<Vec<_>>()
    });
    let mut results: Vec<_> = by_core.into_iter().flatten().collect();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Calls `run` on each job in a thread of its own, each starting `gap` after the one before.
pub fn run_staggered<J: Sync, T: Send>(
    jobs: &[J],
    gap: Duration,
    run: impl Fn(&J) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let run = &run;
        let start = |(job, place)| {
            scope.spawn(move || {
                thread::sleep(gap * place);
                run(job)
            })
        };
        let threads: Vec<_> = jobs.iter().zip(0_u32..).map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("the job finishes")).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_their_pair_and_side() {
        assert_eq!(run_in_pairs(&[[1, 2], [3, 4], [5, 6]], |n| -n), [[-1, -2], [-3, -4], [-5, -6]]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn both_processes_get_the_same_single_core() {
        let cores_of_child = |_: &()| {
            let mut command = std::process::Command::new("grep");
            command.args(["Cpus_allowed_list", "/proc/self/status"]);
            crate::measure::measure_unsampled(command).unwrap().stdout
        };
        for [first, second] in run_in_pairs(&[[(); 2]; 4], cores_of_child) {
            assert_eq!(first, second);
            assert!(first.split_once(':').unwrap().1.trim().parse::<usize>().is_ok(), "{first}");
        }
    }
}
