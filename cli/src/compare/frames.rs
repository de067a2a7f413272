//! The frame times of a run.

/// A frame that takes 1.5 times the median has missed a display refresh.
const HITCH_FACTOR: f64 = 1.5;
/// A delay below one refresh at 120 Hz is imperceptible, however short the median frame is.
const MIN_HITCH_DELAY: f64 = 0.008;

/// In seconds and in order. There are at least two.
#[derive(Clone, Debug)]
pub struct Frames(Vec<f64>);

impl Frames {
    pub fn new(seconds: Vec<f64>) -> Option<Self> {
        (seconds.len() >= 2).then_some(Self(seconds))
    }

    /// Returns the nearest-rank quantile for `share`, from 0 to 1.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (share * self.0.len() as f64).ceil() as usize;
        *self.0.clone().select_nth_unstable_by(rank.max(1) - 1, f64::total_cmp).1
    }

    /// Computes the hitch threshold from all runs together, so that their counts are comparable.
    pub fn compute_hitch_threshold<'a>(all: impl Iterator<Item = &'a Self>) -> Option<f64> {
        let median = Self::new(all.flat_map(|frames| &frames.0).copied().collect())?.quantile(0.5);
        Some((median * HITCH_FACTOR).max(median + MIN_HITCH_DELAY))
    }

    pub fn count_longer_than(&self, seconds: f64) -> usize {
        self.0.iter().filter(|&&frame| frame > seconds).count()
    }

    /// Returns each frame's start and duration, downsampled to `max_points` by taking maxima.
    pub fn over_time(&self, max_points: usize) -> Vec<(f64, f64)> {
        let timed =
            |clock: &mut f64, &frame: &f64| Some((std::mem::replace(clock, *clock + frame), frame));
        let all: Vec<_> = self.0.iter().scan(0.0, timed).collect();
        let longest =
            |window: &[(f64, f64)]| window.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1));
        all.chunks(all.len().div_ceil(max_points)).filter_map(longest).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_rank() {
        let frames = Frames::new((1..=200).rev().map(f64::from).collect()).unwrap();
        assert_eq!([0.5, 0.99, 1.0].map(|share| frames.quantile(share)), [100.0, 198.0, 200.0]);
    }

    #[test]
    fn jitter_at_a_high_rate_is_no_hitch() {
        let frames = Frames::new(vec![0.001, 0.001, 0.001, 0.004, 0.05]).unwrap();
        assert_eq!(
            frames
                .count_longer_than(Frames::compute_hitch_threshold([&frames].into_iter()).unwrap()),
            1
        );
    }

    #[test]
    fn thinning_keeps_a_lone_hitch_in_its_place() {
        let mut seconds = vec![1.0; 10_000];
        seconds[7777] = 9.0;
        let points = Frames::new(seconds).unwrap().over_time(100);
        assert!(points.len() == 100 && points.contains(&(7777.0, 9.0)));
    }
}
