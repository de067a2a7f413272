//! Decides whether a byte count grows, from its minima over time.
//!
//! A regression line would take a game's levels for growth. So the run is cut into three periods,
//! and only the minimum of each counts. Loading raises that *floor* once, and a leak does so twice.

pub use tinymemmgr_protocol::minima::Minimum;

/// A shorter run mostly shows loading.
pub const MIN_RUN_MS: u64 = 10_000;
/// The starts of the three periods, as fractions of the run: over all of it, and over its second half.
pub const WHOLE_RUN: [f64; 3] = [0.0625, 0.4, 0.65];
const SECOND_HALF: [f64; 3] = [0.45, 0.62, 0.76];
/// A step of the floor must exceed this many bytes in a series that never falls.
const MIN_STEP: f64 = (160 << 10) as f64;
/// A smaller step counts only if the series rises steadily.
pub const LARGE_STEP: f64 = (512 << 10) as f64;
/// A step must also exceed this many standard errors of the sampling.
const MIN_Z_SCORE: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trend {
    /// In bytes per second.
    Growing(f64),
    Flat,
    Inconclusive,
}

impl Trend {
    pub fn rate(self) -> Option<f64> {
        match self {
            Self::Growing(rate) => Some(rate),
            Self::Flat => Some(0.0),
            Self::Inconclusive => None,
        }
    }
}

/// The values of a byte count, or its minima in consecutive windows, without those of the shutdown.
pub struct Series {
    points: Vec<Minimum>,
    end_ms: u64,
}

impl Series {
    pub fn new(points: impl Iterator<Item = Minimum>, end_ms: u64) -> Self {
        Self { points: points.filter(|it| it.ms < get_shutdown_ms(end_ms)).collect(), end_ms }
    }

    pub fn get_floor(&self, period_starts: [f64; 3]) -> Option<Floor> {
        let mut minima = [None::<Minimum>; 3];
        for &point in &self.points {
            let has_started = |start: &f64| point.ms as f64 >= start * self.end_ms as f64;
            if let Some(index) = period_starts.iter().rposition(has_started) {
                minima[index] = minima[index].filter(|it| it.bytes <= point.bytes).or(Some(point));
            }
        }
        Some(Floor([minima[0]?, minima[1]?, minima[2]?]))
    }

    pub fn get_trend(&self) -> Trend {
        let Some(floor) = self.get_floor(WHOLE_RUN).filter(|_| self.end_ms >= MIN_RUN_MS) else {
            return Trend::Inconclusive;
        };
        let (late_floor, noise) =
            (self.get_floor(SECOND_HALF), self.get_max_drawdown(WHOLE_RUN[0]));
        let large_step = LARGE_STEP.max(noise / 32.0);
        let is_steady = late_floor.is_some_and(|it| it.keeps_pace(floor.get_rate()));
        let is_smooth = is_steady && floor.is_linear();
        let min_step = if is_smooth { noise.clamp(MIN_STEP, large_step) } else { large_step };
        // If loading explains one step, the other alone could be chance.
        if floor.rises(min_step, MIN_Z_SCORE)
            && (floor.is_linear() || is_steady)
            && !self.has_stopped(floor, floor.get_rate())
        {
            Trend::Growing(floor.get_rate())
        } else if late_floor.is_some_and(|it| it.rises(large_step, MIN_Z_SCORE)) {
            Trend::Inconclusive
        } else {
            Trend::Flat
        }
    }

    /// The lowest rate, in bytes per second, that is reported once a linear leak is added.
    pub fn find_detection_limit(&self) -> Option<f64> {
        let mut leak_rates = std::iter::successors(Some(1.0), |rate| Some(rate * 1.1)).take(256);
        leak_rates.find_map(|leak_rate: f64| {
            let add_leak = |point: &Minimum| Minimum {
                bytes: point.bytes + (leak_rate * point.ms as f64 / 1e3) as u64,
                ..*point
            };
            let with_leak = Self::new(self.points.iter().map(add_leak), self.end_ms);
            with_leak.get_trend().rate().filter(|&rate| rate > 0.0).map(|it| it.max(leak_rate))
        })
    }

    /// Whether the series stays at the `floor`'s last minimum for a tenth of the run, during which
    /// growth at `rate` would have lifted it well clear.
    pub fn has_stopped(&self, Floor([_, middle, last]): Floor, rate: f64) -> bool {
        let tolerance = last.bytes.saturating_sub(middle.bytes) / 10;
        let start_ms = (WHOLE_RUN[2] * self.end_ms as f64) as u64;
        let is_at_floor = |it: &&Minimum| it.ms >= start_ms && it.bytes <= last.bytes + tolerance;
        let noise = self.get_max_drawdown(WHOLE_RUN[2]);
        let first = self.points.iter().find(is_at_floor).unwrap_or(&last);
        self.points.iter().filter(|it| it.ms >= first.ms + self.end_ms / 10).any(|point| {
            let expected_rise = rate * (point.ms - first.ms) as f64 / 1e3;
            let error = MIN_Z_SCORE * (point.error as f64).hypot(first.error as f64);
            let rise = point.bytes as f64 - first.bytes as f64;
            rise < expected_rise / 3.0 && expected_rise - rise > error + noise
        })
    }

    /// The largest fall from a value to a later one, from the fraction `start` of the run on.
    fn get_max_drawdown(&self, start: f64) -> f64 {
        let start_ms = (start * self.end_ms as f64) as u64;
        let (mut peak, mut drawdown) = (0, 0);
        for point in self.points.iter().filter(|point| point.ms >= start_ms) {
            peak = peak.max(point.bytes);
            drawdown = drawdown.max(peak - point.bytes);
        }
        drawdown as f64
    }
}

/// The minimum of each of a run's three periods.
#[derive(Clone, Copy)]
pub struct Floor(pub [Minimum; 3]);

impl Floor {
    /// Whether both steps exceed `min_bytes`, and `min_z_score` standard errors.
    pub fn rises(self, min_bytes: f64, min_z_score: f64) -> bool {
        self.0.array_windows().all(|[from, to]| {
            let error = (from.error as f64).hypot(to.error as f64);
            to.bytes as f64 - from.bytes as f64 > min_bytes.max(min_z_score * error)
        })
    }

    /// The bytes per second of the first step, of the second, and of both.
    pub fn get_slopes(self) -> [f64; 3] {
        [(0, 1), (1, 2), (0, 2)].map(|(from, to)| {
            let (from, to) = (self.0[from], self.0[to]);
            // Minima on both sides of a period's start are too close to give a slope.
            let interval_ms = (to.ms - from.ms).max(from.ms / 5);
            (to.bytes as f64 - from.bytes as f64) * 1e3 / interval_ms as f64
        })
    }

    /// Whether neither step is over twice as steep as the other, as loading a level would make it.
    fn is_linear(self) -> bool {
        let [first, second, _] = self.get_slopes();
        first.max(second) <= 2.0 * first.min(second)
    }

    /// Whether the first minimum is too low for the others. A level can only make one too high.
    pub fn starts_with_loading(self) -> bool {
        let [first, second, _] = self.get_slopes();
        second.abs() < first / 2.0
    }

    /// In bytes per second, without a step that includes loading.
    pub fn get_rate(self) -> f64 {
        let [first, second, both] = self.get_slopes();
        if self.is_linear() { both } else { first.min(second) }
    }

    /// Whether both steps rise at a third of `rate` or more.
    fn keeps_pace(self, rate: f64) -> bool {
        self.get_slopes().iter().all(|&slope| slope >= rate / 3.0)
    }
}

/// The time from which a run counts as shutting down, when a program frees everything.
pub fn get_shutdown_ms(end_ms: u64) -> u64 {
    end_ms - (end_ms / 10).min(1000).max(end_ms / 20)
}

/// Every rate has the same unit, so that any two can be compared.
pub fn format_rate(bytes_per_second: f64) -> String {
    format!("{} an hour", crate::text::format_bytes(bytes_per_second * 3600.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    fn create_series(seconds: u64, get_mib: impl Fn(f64) -> f64) -> Series {
        let get_point =
            |ms| Minimum { ms, bytes: (get_mib(ms as f64 / 1e3) * MIB) as u64, error: 0 };
        Series::new((0..seconds * 1000).step_by(seconds as usize).map(get_point), seconds * 1000)
    }

    /// The MiB per second of a run of 20 s.
    fn get_growth(get_mib: impl Fn(f64) -> f64) -> Option<f64> {
        create_series(20, get_mib).get_trend().rate().map(|rate| (rate / MIB * 10.0).round() / 10.0)
    }

    #[test]
    fn levels_are_not_growth_and_do_not_hide_it() {
        for period in [0.3, 1.0, 2.5, 3.0] {
            let get_level = |t: f64| (t % period * 500.0).min(50.0) * f64::from(t % period > 0.05);
            assert_eq!(get_growth(get_level), Some(0.0), "every {period} s");
            assert_eq!(get_growth(|t| get_level(t) + t), Some(1.0), "every {period} s");
        }
    }

    #[test]
    fn loading_and_shutdown_neither_are_growth_nor_change_its_rate() {
        assert_eq!(get_growth(|t| if t > 19.5 { 0.0 } else { 9.0 * t.min(7.0) }), Some(0.0));
        assert_eq!(get_growth(|t| if t > 11.0 { 80.0 } else { 10.0 }), Some(0.0));
        assert_eq!(get_growth(|t| if t > 19.5 { 0.0 } else { 30.0 * t.min(5.0) + t }), Some(1.0));
    }

    #[test]
    fn slow_loading_that_ends_is_not_growth() {
        assert_ne!(get_growth(|t| 5.0 * t.min(14.0)), Some(5.0));
    }

    #[test]
    fn loading_and_one_chance_step_are_not_growth() {
        let get_floor = |t: f64| -> f64 {
            if t < 9.0 {
                20.0
            } else if t < 12.5 {
                26.0
            } else {
                22.0
            }
        };
        assert_eq!(get_growth(|t| get_floor(t).min(8.0 * t)), Some(0.0));
    }

    #[test]
    fn a_small_cache_that_fills_up_is_not_growth() {
        assert_eq!(get_growth(|t| 0.05 * t.min(13.0)), Some(0.0));
    }

    #[test]
    fn a_leak_of_50_mib_an_hour_is_detected_in_a_minute() {
        let trend = create_series(60, |t| 900.0 + t * 50.0 / 3600.0).get_trend();
        assert_eq!(trend.rate().map(|rate| (rate * 3600.0 / MIB).round()), Some(50.0));
    }

    #[test]
    fn the_detection_limit_separates_reported_leaks_from_others_and_falls_with_time() {
        let limits = [60, 600].map(|seconds| {
            let limit = create_series(seconds, |_| 100.0).find_detection_limit().unwrap() / MIB;
            let get_trend = |rate: f64| create_series(seconds, |t| 100.0 + t * rate).get_trend();
            assert_eq!(get_trend(0.85 * limit), Trend::Flat);
            assert!(matches!(get_trend(1.05 * limit), Trend::Growing(_)));
            limit
        });
        assert!(limits[1] < limits[0] / 8.0);
    }
}
