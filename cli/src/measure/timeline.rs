//! Samples over a run of any length, in bounded memory.

const MAX_POINTS: usize = 1024;

/// Values by seconds since the start, evenly downsampled. The newest is always kept.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Timeline<T> {
    points: Vec<(f64, T)>,
    /// The minimum interval between points, except before the newest.
    spacing: f64,
}

impl<T> Timeline<T> {
    pub fn push(&mut self, seconds: f64, value: T) {
        if matches!(&self.points[..], [.., before, newest] if newest.0 - before.0 < self.spacing) {
            self.points.pop();
        }
        if self.points.len() == MAX_POINTS {
            self.spacing = 2.0 * (seconds - self.points[0].0) / MAX_POINTS as f64;
            self.points.dedup_by(|later, earlier| later.0 - earlier.0 < self.spacing);
        }
        self.points.push((seconds, value));
    }

    pub fn points(&self) -> &[(f64, T)] {
        &self.points
    }

    pub fn last(&self) -> Option<&T> {
        self.points.last().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_both_ends_and_no_wide_gap() {
        let mut timeline = Timeline::default();
        (0..=100_000).for_each(|step| timeline.push(f64::from(step), step));
        let points = timeline.points();
        assert!(points.len() <= MAX_POINTS);
        assert_eq!((points[0].1, timeline.last()), (0, Some(&100_000)));
        assert!(points.windows(2).all(|pair| pair[1].0 - pair[0].0 < 1000.0));
    }
}
