// Lets a CUDA kernel compile as host C++. driver.cpp runs each of a block's threads as a fiber.

struct Index { unsigned x; };
extern Index threadIdx, blockIdx;
void __syncthreads();
unsigned long long shuffle(unsigned long long bits, int lane_mask);
float widen_f16(unsigned short bits);
unsigned short round_to_f16(float value);

#ifdef ENTRY
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

template <class T> T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle(bits, lane_mask);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T replace(T* target, T value) { T old = *target; return *target = value, old; }
template <class T> T atomicCAS(T* at, T wanted, T value) { return replace(at, *at == wanted ? value : *at); }
template <class T> T atomicMax(T* at, T value) { return replace(at, value > *at ? value : *at); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

#define MATH(name) \
    template <class... T> float name(float x, T... rest) { return __builtin_##name##f(x, rest...); } \
    template <class... T> double name(double x, T... rest) { return __builtin_##name(x, rest...); }
MATH(fabs) MATH(floor) MATH(ceil) MATH(rint) MATH(sqrt) MATH(exp) MATH(log) MATH(log1p) MATH(erf) MATH(erfc)
MATH(sin) MATH(cos) MATH(tan) MATH(asin) MATH(acos) MATH(atan) MATH(sinh) MATH(cosh) MATH(tanh) MATH(asinh)
MATH(acosh) MATH(atanh) MATH(pow) MATH(fmod) MATH(copysign) MATH(fmax) MATH(fma)

#include SOURCE

extern "C" const unsigned long argument_bytes = sizeof(Arguments);
extern "C" void run_thread(const void* arguments) { ENTRY(*static_cast<const Arguments*>(arguments)); }
#endif
