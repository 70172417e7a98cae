//! Draws the next token from a model's logits.

/// Only this many of the likeliest tokens can be drawn.
const CANDIDATES: usize = 40;

pub struct Sampler {
    temperature: f32,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(temperature: f32, seed: u64) -> Self {
        Self { temperature, random: fastrand::Rng::with_seed(seed) }
    }

    /// Adding Gumbel noise to logits and taking the largest is the same as drawing from their softmax.
    pub fn pick(&mut self, logits: &[f32]) -> u32 {
        let mut tokens = Vec::from_iter(0..logits.len());
        if tokens.len() > CANDIDATES {
            tokens.select_nth_unstable_by(CANDIDATES, |&a, &b| logits[b].total_cmp(&logits[a]));
            tokens.truncate(CANDIDATES);
        }
        let mut best_token = 0;
        let mut best_score = f32::NEG_INFINITY;
        for token in tokens {
            let noise = -(-self.random.f32().max(f32::MIN_POSITIVE).ln()).ln();
            let score = logits[token] + self.temperature * noise;
            if score > best_score {
                best_token = token;
                best_score = score;
            }
        }
        best_token as u32
    }
}
