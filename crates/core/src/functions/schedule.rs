//! When a `Cron` or a `Period` is due.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Timestamp};

use crate::text::quoted;
use crate::{Error, Result};

const MAX_PATTERN_BYTES: usize = 1000;
const SHORTEST_PERIOD: SignedDuration = SignedDuration::from_millis(100);
const LONGEST_PERIOD_SECONDS: f64 = 100.0 * 366.0 * 86_400.0;

#[derive(Debug, Clone)]
pub enum Schedule {
    Cron(Box<Cron>, TimeZone),
    /// Months differ in length, so they are counted apart. In UTC every day is as long.
    Period {
        months: i64,
        rest: SignedDuration,
    },
}

impl Schedule {
    /// Takes a pattern of five fields, and the IANA name of a time zone. Empty means UTC.
    pub fn cron(pattern: &str, zone: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!(
                "Invalid Cron pattern {}: {cause}. Give five fields, as in \"5 4 * * *\".",
                quoted(pattern)
            ))
        };
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(invalid(&"it is over 1,000 bytes"));
        }
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true);
        let cron = parser.build().parse(pattern);
        let cron = cron.map_err(|cause| invalid(&cause.to_string().trim_end_matches('.')))?;
        let zone = TimeZone::get(if zone.is_empty() { "UTC" } else { zone }).map_err(|_| {
            Error::Invalid(format!(
                "Unknown time zone {}. Use an IANA name, such as \"Europe/Paris\".",
                quoted(zone)
            ))
        })?;
        let schedule = Self::Cron(Box::new(cron), zone);
        match schedule.next_after(Timestamp::now(), Timestamp::now()) {
            Some(_) => Ok(schedule),
            None => Err(invalid(&"no day ever matches it")),
        }
    }

    pub fn period(months: i64, seconds: f64) -> Result<Self> {
        let is_sound = (0..=1200).contains(&months)
            && (0.0..=LONGEST_PERIOD_SECONDS).contains(&seconds)
            && (months > 0 || seconds >= SHORTEST_PERIOD.as_secs_f64());
        if !is_sound {
            return Err(Error::Invalid(
                "A Period must be between 0.1 seconds and 100 years.".into(),
            ));
        }
        let rest = SignedDuration::from_secs_f64(seconds);
        Ok(Self::Period { months, rest })
    }

    /// The first time later than `time`. A period counts from `start`, the app's deployment.
    pub(super) fn next_after(&self, time: Timestamp, start: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Cron(cron, zone) => {
                let second = Timestamp::from_second(time.as_second()).ok()?;
                let next =
                    cron.find_next_occurrence(&second.to_zoned_datetime(zone.clone()), false);
                Some(next.ok()?.timestamp())
            }
            Self::Period { months, rest } => {
                // Each is counted from the start, so that 31 January leads to 31 March.
                let nth = |n: i64| {
                    let months = Span::new().try_months(months.checked_mul(n)?).ok()?;
                    let day = start
                        .to_zoned_datetime(TimeZone::UTC)
                        .checked_add(months)
                        .ok()?;
                    let rest = rest.as_nanos().checked_mul(n.into())?;
                    let rest = SignedDuration::try_from_nanos_i128(rest)?;
                    day.timestamp().checked_add(rest).ok()
                };
                let longest = *months as f64 * 31.0 * 86_400.0 + rest.as_secs_f64();
                let surely_past = (time.duration_since(start).as_secs_f64() / longest) as i64;
                (surely_past.max(1)..)
                    .map_while(nth)
                    .find(|due| *due > time)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn times(schedule: &Schedule, start: &str, count: usize) -> Vec<String> {
        let start: Timestamp = start.parse().unwrap();
        let next = |time: &Timestamp| schedule.next_after(*time, start);
        let times = std::iter::successors(next(&start), next);
        times.take(count).map(|time| time.to_string()).collect()
    }

    #[test]
    fn a_cron_keeps_its_local_time_when_the_clocks_change() {
        let schedule = Schedule::cron("0 6 * * *", "America/New_York").unwrap();
        assert_eq!(
            times(&schedule, "2027-03-13T00:00:00.5Z", 2),
            ["2027-03-13T11:00:00Z", "2027-03-14T10:00:00Z"]
        );
    }

    #[test]
    fn a_weekday_is_numbered_as_in_crontab() {
        for sunday in ["0 9 * * 0", "0 9 * * 7", " 0  9 * * sun\n"] {
            let schedule = Schedule::cron(sunday, "").unwrap();
            assert_eq!(
                times(&schedule, "2027-01-01T00:00:00Z", 1),
                ["2027-01-03T09:00:00Z"]
            );
        }
    }

    #[test]
    fn a_month_returns_to_its_day() {
        let schedule = Schedule::period(1, 0.0).unwrap();
        assert_eq!(
            times(&schedule, "2027-01-31T12:00:00Z", 2),
            ["2027-02-28T12:00:00Z", "2027-03-31T12:00:00Z"]
        );
    }

    #[test]
    fn what_can_never_be_due_is_refused() {
        for pattern in ["", "* * * *", "* * * * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(Schedule::cron(pattern, "UTC").is_err(), "{pattern}");
        }
        assert!(Schedule::cron("* * * * *", "../../etc/passwd").is_err());
        for (months, seconds) in [(0, 0.0), (-1, 9.0), (1, -9.0), (0, f64::NAN), (0, 1e300)] {
            assert!(Schedule::period(months, seconds).is_err());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_period_is_due_at_the_next_multiple(seconds in 1..1_000_000i64, gone in 0..1_000_000_000i64) {
            let at = |second| Timestamp::from_second(second).unwrap();
            let next = Schedule::period(0, seconds as f64).unwrap().next_after(at(gone), at(0));
            prop_assert_eq!(next, Some(at((gone / seconds + 1) * seconds)));
        }
    }
}
