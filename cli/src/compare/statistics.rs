//! Summary statistics of repeated measurements, and significance tests between two samples.

use distrs::StudentsT;
use serde::Serialize;

/// Stricter than the customary 95%, because one comparison tests several metrics.
pub const CONFIDENCE: f64 = 0.99;
/// With a relative margin above this, an insignificant result is inconclusive and not noise.
const MAX_NOISE_MARGIN: f64 = 0.1;
pub const MAX_RUNS: usize = 10_000;

#[derive(Clone, Debug, Serialize)]
pub struct SampleStats {
    pub mean: f64,
    /// The sample standard deviation; 0 for a single value.
    pub deviation: f64,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order given, and never empty.
    pub values: Vec<f64>,
}

impl SampleStats {
    /// `None` if there are no values.
    pub fn from_values(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<f64> = values.into_iter().collect();
        let mut sorted = values.clone();
        sorted.sort_by(f64::total_cmp);
        let (&min, &max) = (sorted.first()?, sorted.last()?);
        let count = values.len();
        let mean = values.iter().sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let deviation = (squares / (count - 1).max(1) as f64).sqrt();
        let median = sorted[(count - 1) / 2].midpoint(sorted[count / 2]);
        Some(Self { mean, deviation, median, min, max, values })
    }

    /// Returns the distribution-free 95% confidence interval of the median, from the sign test.
    /// With fewer than six values this is the whole range.
    pub fn median_interval(&self) -> (f64, f64) {
        let mut sorted = self.values.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        // The probabilities that exactly, and at most, `trimmed` values are below the median.
        let mut log_probability = count as f64 * 0.5_f64.ln();
        let (mut trimmed, mut tail) = (0, log_probability.exp());
        loop {
            log_probability += ((count - trimmed) as f64 / (trimmed + 1) as f64).ln();
            tail += log_probability.exp();
            if tail > 0.025 {
                return (sorted[trimmed], sorted[count - 1 - trimmed]);
            }
            trimmed += 1;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Lower,
    Higher,
    /// Any real difference is small.
    Noise,
    /// A difference that matters may be there, and more runs would show it.
    TooFewRuns,
}

/// The change of a mean from a baseline's.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Difference {
    /// As a fraction of the baseline: -0.25 is a quarter less.
    pub change: f64,
    /// Half the width of the interval that holds `change` with [`CONFIDENCE`], and so the smallest
    /// change that these values could have shown.
    pub margin: f64,
    pub verdict: Verdict,
    /// The change and its margin in the values' own unit.
    pub gap: f64,
    pub gap_margin: f64,
    /// The mean of the baseline's values that the test used.
    pub baseline_mean: f64,
    /// For [`Verdict::TooFewRuns`], the number of runs that would give another verdict, if the
    /// difference and the variance stay as they are. `None` if that exceeds [`MAX_RUNS`].
    pub required_runs: Option<usize>,
}

impl Difference {
    /// Applies Welch's t-test.
    pub fn from_samples(baseline: &SampleStats, other: &SampleStats, resolution: f64) -> Self {
        let are_disjoint = baseline.max < other.min || other.max < baseline.min;
        let gap = other.mean - baseline.mean;
        Self::new(baseline.mean, gap, &[baseline, other], resolution, are_disjoint)
    }

    /// Applies the paired t-test to `[baseline, other]` pairs. Returns `None` if there are none.
    pub fn from_pairs(pairs: &[[f64; 2]], resolution: f64) -> Option<Self> {
        let baseline = SampleStats::from_values(pairs.iter().map(|[baseline, _]| *baseline))?;
        let gaps =
            SampleStats::from_values(pairs.iter().map(|[baseline, other]| other - baseline))?;
        let all_agree = gaps.min > 0.0 || gaps.max < 0.0;
        Some(Self::new(baseline.mean, gaps.mean, &[&gaps], resolution, all_agree))
    }

    /// `is_one_sided` is true if every value differs from the baseline in the same direction.
    fn new(
        baseline: f64,
        gap: f64,
        sides: &[&SampleStats],
        resolution: f64,
        is_one_sided: bool,
    ) -> Self {
        let gap_margin = compute_margin(sides, resolution, None);
        let (change, margin) = (gap / baseline.abs(), gap_margin / baseline.abs());
        let includes_zero = gap.abs() <= gap_margin;
        let are_both_zero = baseline == 0.0 && gap == 0.0;
        let is_inconclusive =
            gap_margin.is_infinite() || (margin > MAX_NOISE_MARGIN && !are_both_zero);
        let verdict = match includes_zero {
            true if is_one_sided || is_inconclusive => Verdict::TooFewRuns,
            true => Verdict::Noise,
            false if gap < 0.0 => Verdict::Lower,
            false => Verdict::Higher,
        };
        let noise_margin = if is_one_sided { 0.0 } else { MAX_NOISE_MARGIN * baseline.abs() };
        let is_decided = |&count: &usize| {
            compute_margin(sides, resolution, Some(count)) < gap.abs().max(noise_margin)
        };
        let run_count = sides.iter().map(|side| side.values.len()).max().unwrap_or(0);
        let required_runs = (verdict == Verdict::TooFewRuns)
            .then(|| (run_count + 1..=MAX_RUNS).find(is_decided))
            .flatten();
        Self { change, margin, verdict, gap, gap_margin, baseline_mean: baseline, required_runs }
    }
}

/// Returns the half-width of the confidence interval of the difference of the means of `sides`.
/// With a `run_count`, returns the one that so many values on each side would give.
fn compute_margin(sides: &[&SampleStats], resolution: f64, run_count: Option<usize>) -> f64 {
    if sides.iter().any(|side| side.values.len() < 2) {
        return f64::INFINITY;
    }
    let get_count = |side: &SampleStats| run_count.unwrap_or(side.values.len()) as f64;
    // The variance is at least that of rounding the values to steps of `resolution`.
    let get_mean_variance = |side: &&SampleStats| {
        side.deviation.powi(2).max(resolution.powi(2) / 12.0) / get_count(side)
    };
    let variance: f64 = sides.iter().map(get_mean_variance).sum();
    if variance == 0.0 {
        return 0.0;
    }
    let weight = |side: &&SampleStats| get_mean_variance(side).powi(2) / (get_count(side) - 1.0);
    // The epsilon keeps rounding error from flooring a whole number to the one below.
    let degrees_of_freedom = variance.powi(2) / sides.iter().map(weight).sum::<f64>() + 1e-9;
    StudentsT::ppf(CONFIDENCE.midpoint(1.0), degrees_of_freedom.floor().max(1.0)) * variance.sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn difference(baseline: &[f64], other: &[f64]) -> Difference {
        let stats = |values: &[f64]| SampleStats::from_values(values.iter().copied()).unwrap();
        Difference::from_samples(&stats(baseline), &stats(other), 0.0)
    }

    #[test]
    fn sample_stats_match_known_values() {
        let stats = SampleStats::from_values([9.0, 1.0, 2.0, 4.0]).unwrap();
        assert_eq!((stats.mean, stats.median, stats.min, stats.max), (4.0, 3.0, 1.0, 9.0));
        assert!((stats.deviation - 3.559).abs() < 0.001);
        assert!(SampleStats::from_values([]).is_none());
    }

    #[test]
    fn the_median_interval_matches_the_sign_test_table() {
        for (count, ranks) in
            [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
        {
            let (low, high) = SampleStats::from_values((1..=count).rev().map(f64::from))
                .unwrap()
                .median_interval();
            assert_eq!((low as i32, high as i32), ranks);
        }
    }

    #[test]
    fn the_margin_matches_the_t_table() {
        // Four degrees of freedom: 4.604 standard errors of sqrt(2/3).
        let found = difference(&[9.0, 10.0, 11.0], &[4.0, 5.0, 6.0]);
        assert_eq!((found.change, found.verdict), (-0.5, Verdict::Lower));
        assert!((found.margin - 0.3759).abs() < 0.001);
    }

    #[test]
    fn a_wide_gap_between_few_values_is_not_called_noise() {
        assert_eq!(difference(&[503.0, 511.0], &[386.0, 386.0]).verdict, Verdict::TooFewRuns);
        assert_eq!(difference(&[100.0, 100.1], &[99.0, 99.0]).verdict, Verdict::TooFewRuns);
        assert_eq!(
            difference(&[99.0, 100.0, 101.0], &[99.5, 100.0, 101.0]).verdict,
            Verdict::Noise
        );
    }

    #[test]
    fn the_required_runs_match_the_t_table() {
        // A gap of 1 with deviations of 1: 2.750 * sqrt(2/16) = 0.972, and 2.763 * sqrt(2/15) = 1.009.
        assert_eq!(difference(&[9.0, 10.0, 11.0], &[8.0, 9.0, 10.0]).required_runs, Some(16));
        assert_eq!(difference(&[9.0, 10.0, 11.0], &[4.0, 5.0, 6.0]).required_runs, None);
    }

    #[test]
    fn counts_that_agree_exactly_still_need_some_runs() {
        let verdict = |runs| {
            let [none, one] =
                [0.0, 1.0].map(|count| SampleStats::from_values(vec![count; runs]).unwrap());
            Difference::from_samples(&none, &one, 1.0).verdict
        };
        assert_eq!([verdict(2), verdict(5)], [Verdict::TooFewRuns, Verdict::Higher]);
    }

    #[test]
    fn pairs_cancel_what_both_sides_share() {
        // Two degrees of freedom: 9.925 standard errors of 0.01 / sqrt(3).
        let found =
            Difference::from_pairs(&[[10.0, 9.0], [20.0, 18.99], [30.0, 29.01]], 0.0).unwrap();
        assert_eq!(found.verdict, Verdict::Lower);
        assert!((found.gap_margin - 0.0573).abs() < 0.0001);
    }

    #[test]
    fn overlapping_equal_or_single_values_show_no_difference() {
        assert_eq!(difference(&[9.0, 10.0, 11.0], &[8.0, 9.0, 10.0]).verdict, Verdict::TooFewRuns);
        assert_eq!(difference(&[3.0, 3.0], &[3.0, 3.0]).verdict, Verdict::Noise);
        assert_eq!(difference(&[1.0], &[100.0]).verdict, Verdict::TooFewRuns);
    }
}
