//! The functions of one or two elements, of which element-wise operations and formulas are made.

use super::named;

named! {
    /// A function of one element. Unless it says otherwise, it takes and gives floats.
    UnaryOp {
        /// Any number. Integers wrap.
        Neg = "neg",
        /// Any number. Integers wrap.
        Abs = "abs",
        /// Any number: -1, 0 or 1, and NaN for NaN.
        Sign = "sign",
        /// Logical on `bool`, bitwise on integers.
        Not = "not",
        /// Gives `bool`.
        IsNan = "is_nan",
        Floor = "floor",
        Ceil = "ceil",
        /// Halves go to the even neighbour.
        Round = "round",
        Reciprocal = "reciprocal",
        Sqrt = "sqrt",
        Exp = "exp",
        Log = "log",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
        Erf = "erf",
        Sigmoid = "sigmoid",
        /// `log(1 + exp(x))`, without overflow.
        Softplus = "softplus",
        /// `x * sigmoid(x)`.
        Silu = "silu",
        /// `x * clamp(x / 6 + 1/2, 0, 1)`.
        HardSwish = "hard_swish",
        /// `x / 2 * (1 + erf(x / sqrt(2)))`.
        Gelu = "gelu",
        /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
        GeluTanh = "gelu_tanh",
    }
}

impl UnaryOp {
    /// Whether it takes a float and gives one.
    pub(crate) fn maps_floats(self) -> bool {
        !matches!(self, Self::Not | Self::IsNan)
    }
}

named! {
    /// A function of two elements of one type. Integers wrap, and an integer division by zero is an error.
    BinaryOp {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers round towards zero.
        Div = "div",
        /// The remainder with the sign of the dividend.
        Rem = "rem",
        /// The remainder with the sign of the divisor.
        Mod = "mod",
        /// The exponent may be of any number type. The result has the type of the base.
        Pow = "pow",
        /// NaN if either is.
        Min = "min",
        /// NaN if either is.
        Max = "max",
        /// `a * b` where `a < 0`, else `a`.
        PRelu = "prelu",
        /// Gives `bool`, and takes it too.
        Equal = "equal",
        /// Gives `bool`.
        Less = "less",
        /// Gives `bool`.
        LessOrEqual = "less_or_equal",
        /// Logical on `bool`, bitwise on integers.
        And = "and",
        /// Logical on `bool`, bitwise on integers.
        Or = "or",
        /// Logical on `bool`, bitwise on integers.
        Xor = "xor",
        /// Integers. A count that is negative or not below the width shifts every bit out.
        ShiftLeft = "shift_left",
        /// Integers, keeping the sign. A count that is negative or not below the width shifts every bit out.
        ShiftRight = "shift_right",
    }
}

impl BinaryOp {
    /// Whether it gives `bool`.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    /// Whether it takes floats and gives one.
    pub(crate) fn maps_floats(self) -> bool {
        !self.is_comparison() && !matches!(self, Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight)
    }
}
