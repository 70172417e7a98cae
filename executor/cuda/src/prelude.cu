// What every kernel shares. A kernel is a function template over its arguments, whose type `Source` writes.
// No header is included, so NVRTC needs no toolkit.

#define DEVICE __device__ __forceinline__
#define KERNEL template <class A> DEVICE void
#define UNROLL _Pragma("unroll")

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
enum class Bool : u8 {};

// The stand-in for a GPU has its own versions of these two.
#ifdef __CUDA_ARCH__
DEVICE f32 widen_f16(u16 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE u16 round_to_f16(f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

// Floats of 16 bits are only stored. Reading one gives an f32, and assigning to one rounds to the nearest, or to even.
struct f16 {
    u16 bits;
    DEVICE operator f32() const { return widen_f16(bits); }
    DEVICE void operator=(f32 x) { bits = round_to_f16(x); }
};

struct bf16 {
    u16 bits;
    DEVICE operator f32() const { return __uint_as_float(u32(bits) << 16); }
    DEVICE void operator=(f32 x) {
        u32 all = __float_as_uint(x);
        bits = x != x ? (all >> 16) | 0x40 : (all + 0x7fff + ((all >> 16) & 1)) >> 16;
    }
};

constexpr int BLOCK = 256;
constexpr int WARP = 32;

template <class T, class U> constexpr bool is_same = false;
template <class T> constexpr bool is_same<T, T> = true;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;

DEVICE i64 thread_number() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
template <class T> DEVICE T least(T a, T b) { return b < a || b != b ? b : a; }
template <class T> DEVICE T greatest(T a, T b) { return b > a || b != b ? b : a; }

template <class T> DEVICE T highest() {
    if constexpr (is_float<T>) return T(__int_as_float(0x7f800000));
    else if constexpr (is_same<T, Bool>) return T(1);
    else return T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < T(1))));
}

template <class T> DEVICE T lowest() {
    if constexpr (is_float<T>) return -highest<T>();
    else if constexpr (is_same<T, Bool>) return T(0);
    else return T(~highest<T>());
}

// An element in the type that arithmetic is done in: a float in at least 32 bits, and anything else in 64.
template <class T> DEVICE auto widen(T x) {
    if constexpr (is_float<T> || is_same<T, u64>) return x;
    else if constexpr (is_half<T>) return f32(x);
    else if constexpr (is_same<T, Bool>) return i64(x != T(0));
    else return i64(x);
}

// Of the two f32 around a number, the one whose last bit is set. Rounding that to 16 bits is as if it were done at once.
DEVICE f32 round_to_odd(f64 x) {
    f32 nearest = f32(x);
    u32 bits = __float_as_uint(nearest);
    if (x != x || f64(nearest) == x || bits % 2 == 1) return nearest;
    return __uint_as_float(fabs(f64(nearest)) > fabs(x) ? bits - 1 : bits + 1);
}

// Converts as a cast does: integers wrap, and a float saturates on its way to an integer.
template <class T, class W> DEVICE void store(T& target, W x) {
    if constexpr (is_same<T, Bool>) target = T(x != W(0));
    else if constexpr (is_half<T> && is_same<W, f32>) target = x;
    else if constexpr (is_half<T>) target = round_to_odd(f64(x));
    else if constexpr (is_float<T> || !is_float<W>) target = T(x);
    else target = x != x ? T(0) : x <= W(lowest<T>()) ? lowest<T>() : x >= W(highest<T>()) ? highest<T>() : T(x);
}

template <int N> struct Offsets {
    i64 of[N];
    DEVICE i64 operator[](int tensor) const { return of[tensor]; }
};

// A shape of up to AXES axes, innermost first, and the strides of N tensors along each.
template <int AXES, int N> struct Walk {
    i64 rank;
    struct { i64 length, strides[N]; } axes[AXES];

    // Each tensor's offset at a position in row-major order.
    DEVICE Offsets<N> operator()(i64 position) const {
        Offsets<N> at = {};
        UNROLL for (int axis = 0; axis < AXES; axis++) {
            if (axis >= rank) break;
            i64 rest = axis + 1 == rank ? 0 : i64(u64(position) / u64(axes[axis].length));
            i64 index = position - rest * axes[axis].length;
            UNROLL for (int tensor = 0; tensor < N; tensor++) at.of[tensor] += index * axes[axis].strides[tensor];
            position = rest;
        }
        return at;
    }
};

// The numbers are those of flag.rs.
enum class Fault : u64 { signed_index = 1, unsigned_index, division, count, empty_window, gap, overflow };

// Records a fault, unless one has been. The one thread that gets `true` adds the details, from word 2 on.
template <class A> DEVICE bool claim_flag(const A& a, Fault fault) {
    if (atomicCAS(a.flag, 0ull, u64(fault)) != 0) return false;
    a.flag[1] = a.tag;
    return true;
}
