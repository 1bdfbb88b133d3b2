//! Usage over a sandbox's life, against its request and its limit.

use maud::{Markup, html};
use sandlot_core::record::{Record, Sample};
use sandlot_core::report::words::{cores, size, span};

/// Of the drawing. The style sheet stretches it to fit.
const WIDTH: f64 = 500.0;
const HEIGHT: f64 = 140.0;
const HEADROOM: f64 = 1.1;
/// Over less time than this, the kernel's accounting is too coarse to give a rate.
const SHORTEST_STEP: f64 = 0.1;

struct Plot {
    title: &'static str,
    summary: String,
    /// Times and values.
    points: Vec<(f64, f64)>,
    /// Level lines, by class and value.
    marks: [(&'static str, Option<f64>); 3],
    show: fn(f64) -> String,
}

pub(super) fn memory(record: &Record) -> Markup {
    let (resources, usage) = (&record.definition.resources, record.history.usage);
    let point = |sample: &Sample| (sample.at, sample.memory_bytes as f64);
    let plot = Plot {
        title: "Memory",
        summary: match record.status.result() {
            None => format!("{} now", size(usage.memory_bytes)),
            Some(_) => String::new(),
        },
        points: samples(record).iter().map(point).collect(),
        marks: [
            ("request", Some(resources.memory_reserved() as f64)),
            ("limit", resources.memory_limit.map(|bytes| bytes as f64)),
            // The kernel keeps this one, so it shows a spike between two samples.
            ("peak", Some(usage.peak_memory_bytes as f64)),
        ],
        show: |bytes| size(bytes as u64),
    };
    plot.draw(record)
}

pub(super) fn cpu(record: &Record) -> Markup {
    let (resources, usage) = (&record.definition.resources, record.history.usage);
    let mut samples = samples(record);
    samples.dedup_by(|later, kept| later.at - kept.at < SHORTEST_STEP);
    let step = |[from, to]: &[Sample; 2]| {
        let rate = (to.cpu_seconds - from.cpu_seconds) / (to.at - from.at);
        [(from.at, rate), (to.at, rate)]
    };
    let (used, throttled) = (span(usage.cpu_seconds), span(usage.throttled_seconds));
    let plot = Plot {
        title: "CPU",
        summary: format!("{used} used, {throttled} throttled"),
        points: samples.array_windows().flat_map(step).collect(),
        marks: [
            ("request", Some(resources.cpu_reserved())),
            ("limit", resources.cpu_limit),
            ("peak", None),
        ],
        show: cores,
    };
    plot.draw(record)
}

/// From nothing at the start, and up to now while it runs.
fn samples(record: &Record) -> Vec<Sample> {
    let history = &record.history;
    let start = Sample {
        at: record.status.started_at.unwrap_or(record.created_at),
        memory_bytes: 0,
        cpu_seconds: 0.0,
    };
    let now = record.status.result().is_none().then(|| Sample {
        at: record.created_at + record.duration(),
        memory_bytes: history.usage.memory_bytes,
        cpu_seconds: history.usage.cpu_seconds,
    });
    let measured = history.samples.iter().copied();
    [start].into_iter().chain(measured).chain(now).collect()
}

/// To half of a power of two, which makes a round figure of bytes and of cores alike.
fn round_up(value: f64) -> f64 {
    let step = value.log2().floor().exp2() / 2.0;
    (value / step).ceil() * step
}

impl Plot {
    fn draw(&self, record: &Record) -> Markup {
        let marks = self.marks.iter();
        let marks: Vec<_> = marks
            .filter_map(|(class, value)| Some((*class, (*value)?)))
            .collect();
        let values = self.points.iter().map(|(_, value)| *value);
        let values = values.chain(marks.iter().map(|(_, value)| *value));
        let top = round_up(values.fold(f64::MIN_POSITIVE, f64::max) * HEADROOM);
        let duration = record.duration().max(f64::EPSILON);
        let x = |at: f64| (at - record.created_at) / duration * WIDTH;
        let y = |value: f64| HEIGHT * (1.0 - value / top);
        let ground = |point: Option<&(f64, f64)>| point.map(|(at, _)| (*at, 0.0));
        let outline = (ground(self.points.first()).into_iter())
            .chain(self.points.iter().copied())
            .chain(ground(self.points.last()));
        let outline: String = outline
            .map(|(at, value)| format!("{:.1},{:.1} ", x(at), y(value)))
            .collect();
        html! {
            figure.card {
                figcaption { b { (self.title) } span.quiet { (self.summary) } }
                div.chart {
                    div.scale.quiet { span { ((self.show)(top)) } span { ((self.show)(top / 2.0)) } span { "0" } }
                    svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none"
                        role="img" aria-label={ (self.title) " over time" } {
                        polyline.used points=(outline) {}
                        @for (class, value) in &marks {
                            @let level = format!("{:.1}", y(*value));
                            line.(class) x1="0" x2=(WIDTH) y1=(level) y2=(level) {}
                        }
                    }
                    div.axis.quiet { span { "0" } span { (span(duration)) } }
                }
                ul.legend {
                    @for (class, value) in &marks { li.(class) { (class) " " ((self.show)(*value)) } }
                }
            }
        }
    }
}
