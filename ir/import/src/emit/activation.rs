//! Functions of one element that take several instructions.

use oarlock_ir::{UnaryOp, ValueId};

use super::Emitter;
use crate::error::Result;

impl Emitter {
    pub fn celu(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        self.widened(x, |x| {
            let curve = self.mul(self.sub(self.unary(UnaryOp::Exp, self.div(x, alpha)?)?, 1.0)?, alpha)?;
            self.add(self.max(x, 0.0)?, self.min(curve, 0.0)?)
        })
    }

    pub fn elu(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        self.widened(x, |x| {
            let curve = self.mul(self.sub(self.unary(UnaryOp::Exp, x)?, 1.0)?, alpha)?;
            self.select(self.less(x, 0.0)?, curve, x)
        })
    }

    pub fn hard_sigmoid(&self, x: ValueId, alpha: f32, beta: f32) -> Result<ValueId> {
        self.clamp(self.add(self.mul(x, alpha)?, beta)?, 0.0, 1.0)
    }

    /// `x * sigmoid(alpha * x)`.
    pub fn swish(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        match alpha {
            1.0 => self.unary(UnaryOp::Silu, x),
            _ => self.widened(x, |x| self.mul(x, self.unary(UnaryOp::Sigmoid, self.mul(x, alpha)?)?)),
        }
    }

    /// `alpha * tanh(beta * x)`.
    pub fn scaled_tanh(&self, x: ValueId, alpha: f32, beta: f32) -> Result<ValueId> {
        self.widened(x, |x| self.mul(self.unary(UnaryOp::Tanh, self.mul(x, beta)?)?, alpha))
    }

    /// `alpha * softplus(beta * x)`.
    pub fn parametric_softplus(&self, x: ValueId, alpha: f32, beta: f32) -> Result<ValueId> {
        self.widened(x, |x| self.mul(self.unary(UnaryOp::Softplus, self.mul(x, beta)?)?, alpha))
    }

    pub fn softsign(&self, x: ValueId) -> Result<ValueId> {
        self.div(x, self.add(self.unary(UnaryOp::Abs, x)?, 1.0)?)
    }

    /// Near 0 the subtraction would cancel, so this is `tanh(x / 2) * (exp(x) + 1)`.
    pub fn exp_minus_one(&self, x: ValueId) -> Result<ValueId> {
        self.widened(x, |x| {
            let power = self.unary(UnaryOp::Exp, x)?;
            self.mul(self.unary(UnaryOp::Tanh, self.mul(x, 0.5)?)?, self.add(power, 1.0)?)
        })
    }

    /// Near 0 the addition would lose `x`, so there it is `2 * atanh(x / (x + 2))`.
    pub fn log_of_one_plus(&self, x: ValueId) -> Result<ValueId> {
        self.widened(x, |x| {
            let near = self.mul(self.unary(UnaryOp::Atanh, self.div(x, self.add(x, 2.0)?)?)?, 2.0)?;
            let far = self.unary(UnaryOp::Log, self.add(x, 1.0)?)?;
            self.select(self.less(self.unary(UnaryOp::Abs, x)?, 0.5)?, near, far)
        })
    }
}
