//! The lines of `metrics.jsonl`, one for each epoch.

use serde_json::{Value, json};

use crate::{
    Metrics,
    report::{Curve, Point},
};

pub fn line(
    [epoch, step]: [u64; 2],
    seconds: f64,
    train: Metrics,
    validation: Option<Metrics>,
) -> Value {
    let mut line = json!({"epoch": epoch, "step": step, "seconds": seconds});
    for (prefix, metrics) in [("", Some(train)), ("val_", validation)] {
        let fields = json!(metrics).as_object().cloned().unwrap_or_default().into_iter();
        fields
            .filter(|(_, value)| !value.is_null())
            .for_each(|(key, value)| line[format!("{prefix}{key}")] = value);
    }
    line
}

pub fn validation_curve(lines: &[Value]) -> Curve {
    let point = |line: &Value| {
        let (samples, loss) = (line["val_samples"].as_u64()?, line["val_loss"].as_f64()?);
        let accuracy = line["val_accuracy"].as_f64();
        let metrics = Metrics { samples, loss, accuracy, top_k_accuracy: None };
        Some(Point::new(line["step"].as_u64()?, &metrics))
    };
    let mut curve = Curve::default();
    lines.iter().filter_map(point).for_each(|point| curve.add(point));
    curve
}
