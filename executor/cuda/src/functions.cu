// The element-wise operations, by their names in the IR. They take widened elements.

#define UNARY(name, value) template <class W> DEVICE auto op_##name(W x) { return value; }
#define BINARY(name, value) template <class W> DEVICE auto op_##name(W a, W b) { return value; }

// Integers wrap, which in C++ only unsigned ones do.
template <class W> DEVICE auto wrapping(W x) {
    if constexpr (is_float<W>) return x;
    else return u64(x);
}

template <class W> DEVICE W op_neg(W x) {
    if constexpr (is_float<W>) return -x;
    else return W(0 - u64(x));
}

template <class W> DEVICE W op_abs(W x) {
    if constexpr (is_float<W>) return fabs(x);
    else return x > W(0) ? x : op_neg(x);
}

UNARY(sign, x != x ? x : x == W(0) ? W(0) : x > W(0) ? W(1) : W(-1))
UNARY(not, ~x)
UNARY(is_nan, i64(x != x))
UNARY(floor, floor(x))
UNARY(ceil, ceil(x))
UNARY(round, rint(x))
UNARY(reciprocal, W(1) / x)
UNARY(sqrt, sqrt(x))
UNARY(exp, exp(x))
UNARY(log, log(x))
UNARY(sin, sin(x))
UNARY(cos, cos(x))
UNARY(tan, tan(x))
UNARY(asin, asin(x))
UNARY(acos, acos(x))
UNARY(atan, atan(x))
UNARY(sinh, sinh(x))
UNARY(cosh, cosh(x))
UNARY(tanh, tanh(x))
UNARY(asinh, asinh(x))
UNARY(acosh, acosh(x))
UNARY(atanh, atanh(x))
UNARY(erf, erf(x))
UNARY(sigmoid, W(1) / (W(1) + exp(-x)))
UNARY(softplus, greatest(x, W(0)) + log1p(exp(-fabs(x))))
UNARY(silu, x * op_sigmoid(x))
UNARY(hard_swish, x * least(greatest(x / W(6) + W(0.5), W(0)), W(1)))
UNARY(gelu, x * W(0.5) * erfc(x * W(-0.70710678118654752)))
UNARY(gelu_tanh, x * op_sigmoid(W(1.5957691216057308) * (x + W(0.044715) * x * x * x)))

BINARY(add, W(wrapping(a) + wrapping(b)))
BINARY(sub, W(wrapping(a) - wrapping(b)))
BINARY(mul, W(wrapping(a) * wrapping(b)))
BINARY(min, least(a, b))
BINARY(max, greatest(a, b))
BINARY(prelu, W(0) > a ? op_mul(a, b) : a)
BINARY(equal, i64(a == b))
BINARY(less, i64(a < b))
BINARY(less_or_equal, i64(a <= b))
BINARY(and, a & b)
BINARY(or, a | b)
BINARY(xor, a ^ b)
BINARY(shift_left, u64(b) < 64 ? W(u64(a) << b) : W(0))
BINARY(shift_right, u64(b) < 64 ? a >> b : a >> 63 >> 1)

// The caller has seen to it that no integer is divided by zero.
template <class W> DEVICE W op_div(W a, W b) { return is_same<W, i64> && b == W(-1) ? op_neg(a) : a / b; }

template <class W> DEVICE W op_rem(W a, W b) {
    if constexpr (is_float<W>) return fmod(a, b);
    else return is_same<W, i64> && b == W(-1) ? W(0) : a % b;
}

template <class W> DEVICE W op_mod(W a, W b) {
    W rest = op_rem(a, b);
    if (rest == W(0)) return W(copysign(0.0, f64(b)));
    return (W(0) > rest) != (W(0) > b) ? rest + b : rest;
}

template <class W, class X> DEVICE auto op_pow(W base, X exponent) {
    if constexpr (is_float<W>) {
        return W(pow(f64(base), f64(exponent)));
    } else if constexpr (is_float<X>) {
        return pow(f64(base), f64(exponent));
    } else {
        bool has_inverse = base == W(1) || (is_same<W, i64> && base == W(-1));
        u64 power = X(0) > exponent && !has_inverse ? 0 : 1;
        for (u64 square = base, bits = exponent; bits != 0; bits >>= 1, square *= square) {
            if (bits & 1) power *= square;
        }
        return W(power);
    }
}
