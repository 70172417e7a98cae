//! Presents a pipeline's stages for `oarlock inspect`.

use oarlock_executor::Report;
use oarlock_executor::pipeline::{Partition, Stage};
use serde_json::{Value, json};

use crate::output;
use crate::units::{bytes_text, milliseconds};

/// One stage, and its plan if the inputs' shapes are known.
struct Share {
    stage: Stage,
    plan: Option<Report>,
}

impl Share {
    /// A plan has the exact figure, and a stage only an estimate.
    fn weight_bytes(&self) -> usize {
        self.plan.as_ref().map_or(self.stage.weight_bytes, |plan| plan.weight_bytes)
    }

    fn to_json(&self) -> Value {
        let Self { stage, plan } = self;
        json!({
            "instructions": stage.instructions,
            "cost_ms": milliseconds(stage.cost),
            "weight_bytes": self.weight_bytes(),
            "arena_bytes": plan.as_ref().map(|plan| plan.arena_bytes),
            "received_bytes": stage.received_bytes,
            "sent_bytes": stage.sent_bytes,
            "last_node": stage.last_node.as_ref().map(|node| node.name()),
        })
    }
}

/// A pipeline's stages, in order.
pub struct Stages(Vec<Share>);

impl Stages {
    /// `plans` has one report for each stage, or none at all.
    pub fn new(partition: &Partition, plans: &[Report]) -> Self {
        let mut plans = plans.iter().cloned();
        Self(partition.stages().iter().map(|stage| Share { stage: stage.clone(), plan: plans.next() }).collect())
    }

    pub fn weight_bytes(&self) -> usize {
        self.0.iter().map(Share::weight_bytes).sum()
    }

    /// The stages' plans as one. They run at once, so their memory adds up.
    pub fn whole_plan(&self) -> Option<Report> {
        let mut whole = Report::default();
        for share in &self.0 {
            let plan = share.plan.as_ref()?;
            whole.instructions += plan.instructions;
            whole.weight_bytes += plan.weight_bytes;
            whole.arena_bytes += plan.arena_bytes;
            whole.lower_bound_bytes += plan.lower_bound_bytes;
            whole.pooled_bytes += plan.pooled_bytes;
            whole.segments += plan.segments;
            whole.lanes = whole.lanes.max(plan.lanes);
            whole.steps.extend_from_slice(&plan.steps);
        }
        Some(whole)
    }

    pub fn to_json(&self) -> Value {
        self.0.iter().map(Share::to_json).collect()
    }

    pub fn to_text(&self) -> String {
        let total: f64 = self.0.iter().map(|share| share.stage.cost.as_secs_f64()).sum();
        let header = ["stage", "ends after", "instructions", "cost", "weights", "arena", "receives", "sends"];
        let mut rows = vec![header.map(String::from).to_vec()];
        for (number, share) in self.0.iter().enumerate() {
            let Share { stage, plan } = share;
            rows.push(vec![
                number.to_string(),
                stage.last_node.as_ref().map_or("", |node| node.name()).into(),
                stage.instructions.to_string(),
                format!("{:.1}%", 100.0 * stage.cost.as_secs_f64() / total.max(f64::MIN_POSITIVE)),
                bytes_text(share.weight_bytes()),
                plan.as_ref().map(|plan| bytes_text(plan.arena_bytes)).unwrap_or_default(),
                bytes_text(stage.received_bytes),
                bytes_text(stage.sent_bytes),
            ]);
        }
        format!("Stages, for one micro-batch:\n{}", output::table(&rows, 2))
    }
}
