// Stand-ins for NVRTC, cuBLASLt and cuDNN, which do what NVIDIA documents for the calls that we make, and no more.

#include "driver.h"

#include <dlfcn.h>

#include <map>

// Drops the bits that TF32 does not have.
static double operand(float value, bool is_tf32) {
    return is_tf32 ? __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, value) + 0x1000) & ~0x1fffu) : value;
}

static const char* SPOILS_CAPTURES = "destroying a handle waits for the GPU, which spoils the captures of other threads";

static bool is_workspace(void* pointer, size_t bytes, size_t needed) {
    return bytes >= needed && uintptr_t(pointer) % 256 == 0 && on_device(pointer, bytes);
}

// ---- NVRTC: the real one compiles each kernel to a cubin, and the stand-in driver gets the source ----

struct Program {
    std::string source;
    void* real;
};

template <class... Arguments>
static int nvrtc(const char* name, Arguments... arguments) {
    static void* library = dlopen(NVRTC, RTLD_NOW | RTLD_DEEPBIND);
    require(library, "the real NVRTC does not load");
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

extern "C" {
// No real version, so that no real cache can be mixed up with ours.
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 1000, 0; }
int nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return nvrtc(__func__, program->real, bytes); }
int nvrtcGetProgramLog(Program* program, char* log) { return nvrtc(__func__, program->real, log); }
int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->source.size() + 1, 0; }
int nvrtcGetCUBIN(Program* program, char* image) { return strcpy(image, program->source.c_str()), 0; }
int nvrtcDestroyProgram(Program** program) { return nvrtc(__func__, &(*program)->real), delete *program, 0; }

int nvrtcCreateProgram(Program** program, const char* source, const char* name, int count, void* headers, void* names) {
    *program = new Program{source, nullptr};
    return nvrtc(__func__, &(*program)->real, source, name, count, headers, names);
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    size_t bytes = 0;
    if (int failure = nvrtc(__func__, program->real, count, options)) return failure;
    require(nvrtc("nvrtcGetCUBINSize", program->real, &bytes) == 0 && bytes > 0, "NVRTC made no cubin");
    return 0;
}
}

// ---- cuBLASLt: column-major D = alpha * op(A) * op(B) + beta * C + bias ----

enum { INVALID = 7, NOT_SUPPORTED = 15, NOT_INITIALIZED = 1 };

// Attributes by their numbers, each with its size and its value.
struct Attributes {
    std::map<int, std::pair<size_t, int64_t>> all;

    int64_t operator[](int attribute) const { return all.at(attribute).second; }

    int set(int attribute, const void* value, size_t bytes) {
        if (!all.count(attribute) || all[attribute].first != bytes) return INVALID;
        all[attribute].second = bytes == 4 ? *static_cast<const int32_t*>(value) : *static_cast<const int64_t*>(value);
        return 0;
    }
};

enum { ROWS = 2, COLUMNS, LEADING, BATCH_COUNT, BATCH_OFFSET };
enum { COMPUTE = 0, TRANSPOSE_A = 3, TRANSPOSE_B, EPILOGUE = 7, BIAS };
enum { MOST_WORKSPACE = 1, SCHEMES = 3, ALIGNMENT_A = 5, ALIGNMENT_B, ALIGNMENT_C, ALIGNMENT_D };

struct Matrix {
    int64_t rows, columns, down, across, count, distance;

    Matrix(const Attributes& layout, bool transposed = false)
        : rows(layout[ROWS]),
          columns(layout[COLUMNS]),
          down(1),
          across(layout[LEADING]),
          count(layout[BATCH_COUNT]),
          distance(layout[BATCH_OFFSET]) {
        if (transposed) std::swap(rows, columns), std::swap(down, across);
    }
    int64_t at(int64_t matrix, int64_t row, int64_t column) const {
        return matrix * distance + row * down + column * across;
    }
    bool lies_at(const float* start, uint64_t alignment) const {
        return uintptr_t(start) % alignment == 0 && on_device(start, 4 * (at(count - 1, rows - 1, columns - 1) + 1));
    }
};

struct Algorithm {
    uint64_t alignments[5], workspace, unused[2];
};
struct Heuristic {
    Algorithm algorithm;
    size_t workspace;
    int state;
    float waves;
    int reserved[4];
};

extern "C" {
int cublasLtCreate(void** handle) { return has_context() ? *handle = malloc(1), 0 : NOT_INITIALIZED; }
int cublasLtDestroy(void*) { return require(false, SPOILS_CAPTURES), 0; }

int cublasLtMatrixLayoutCreate(Attributes** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    *layout = new Attributes{{{ROWS, {8, rows}},
                              {COLUMNS, {8, columns}},
                              {LEADING, {8, leading}},
                              {BATCH_COUNT, {4, 1}},
                              {BATCH_OFFSET, {8, 0}}}};
    return type == 0 && rows > 0 && columns > 0 && leading >= int64_t(rows) ? 0 : INVALID;
}

// 68 is f32, and 77 is TF32. Epilogue 1 is none, and 4 a bias.
int cublasLtMatmulDescCreate(Attributes** description, int compute, int scale) {
    *description = new Attributes{
        {{COMPUTE, {4, compute}}, {TRANSPOSE_A, {4, 0}}, {TRANSPOSE_B, {4, 0}}, {EPILOGUE, {4, 1}}, {BIAS, {8, 0}}}};
    return scale == 0 && (compute == 68 || compute == 77) ? 0 : INVALID;
}

int cublasLtMatmulPreferenceCreate(Attributes** wish) {
    *wish = new Attributes{{{MOST_WORKSPACE, {8, 0}}, {SCHEMES, {4, 7}}}};
    for (int matrix = ALIGNMENT_A; matrix <= ALIGNMENT_D; matrix++) (*wish)->all[matrix] = {4, 256};
    return 0;
}

#define ATTRIBUTES(kind) \
    int kind##SetAttribute(Attributes* object, int attribute, const void* value, size_t bytes) { \
        return object->set(attribute, value, bytes); \
    } \
    int kind##Destroy(Attributes* object) { return delete object, 0; }
ATTRIBUTES(cublasLtMatrixLayout)
ATTRIBUTES(cublasLtMatmulDesc)
ATTRIBUTES(cublasLtMatmulPreference)

// The algorithm needs all the alignment that it is promised. For a depth of 13 there is none, which callers must bear.
// With one row too, that is called invalid.
int cublasLtMatmulAlgoGetHeuristic(void*, Attributes& description, Attributes& a_layout, Attributes& b_layout,
                                   Attributes& c_layout, Attributes& d_layout, Attributes& wish, int, Heuristic* result,
                                   int* found) {
    Matrix a(a_layout, description[TRANSPOSE_A]), b(b_layout, description[TRANSPOSE_B]), d(d_layout);
    bool fits =
        a.columns == b.rows && a.rows == d.rows && b.columns == d.columns && a.count == d.count && b.count == d.count;
    bool has_known_epilogue = description[EPILOGUE] == 1 || description[EPILOGUE] == 4;
    require(has_context() && fits && c_layout.all == d_layout.all && has_known_epilogue, "a product is described wrongly");
    if (a.columns == 13) return *found = 0, d.columns == 1 ? INVALID : NOT_SUPPORTED;
    *result = {};
    for (int matrix = 0; matrix < 4; matrix++) result->algorithm.alignments[matrix] = wish[ALIGNMENT_A + matrix];
    // No preference covers the bias.
    result->algorithm.alignments[4] = 16;
    result->workspace = result->algorithm.workspace =
        a.columns < 16 ? 0 : std::min<int64_t>(1000, wish[MOST_WORKSPACE]);
    return *found = 1, 0;
}

int cublasLtMatmul(void*, Attributes& description, const float* alpha, const float* a_start, Attributes& a_layout,
                   const float* b_start, Attributes& b_layout, const float* beta, const float* c_start,
                   Attributes& c_layout, float* d_start, Attributes& d_layout, const Algorithm& algorithm,
                   void* workspace, size_t bytes, void* stream) {
    LOCKED;
    Matrix a(a_layout, description[TRANSPOSE_A]), b(b_layout, description[TRANSPOSE_B]), c(c_layout), d(d_layout);
    auto bias = reinterpret_cast<const float*>(description[EPILOGUE] == 4 ? description[BIAS] : 0);
    auto& needs = algorithm.alignments;
    if (!has_context() || d.count > 65535 || !a.lies_at(a_start, needs[0]) || !b.lies_at(b_start, needs[1]) ||
        !c.lies_at(c_start, needs[2]) || !d.lies_at(d_start, needs[3]) ||
        !is_workspace(workspace, bytes, algorithm.workspace) ||
        (description[EPILOGUE] == 4 && (uintptr_t(bias) % needs[4] != 0 || !on_device(bias, 4 * d.rows))))
        return INVALID;
    return enqueue(stream,
                   [=, alpha = *alpha, beta = *beta, is_tf32 = description[COMPUTE] == 77] {
                       if (bytes) memset(workspace, 0xee, bytes);
                       for (int64_t matrix = 0; matrix < d.count; matrix++) {
                           for (int64_t column = 0; column < d.columns; column++) {
                               for (int64_t row = 0; row < d.rows; row++) {
                                   double sum = 0;
                                   for (int64_t step = 0; step < a.columns; step++) {
                                       sum += operand(a_start[a.at(matrix, row, step)], is_tf32) *
                                              operand(b_start[b.at(matrix, step, column)], is_tf32);
                                   }
                                   double added = (beta == 0 ? 0 : beta * c_start[c.at(matrix, row, column)]) +
                                                  (bias ? bias[row] : 0.0);
                                   d_start[d.at(matrix, row, column)] = alpha * sum + added;
                               }
                           }
                       }
                   })
               ? INVALID
               : 0;
}
}

// ---- cuDNN: cross-correlation of NCHW floats ----

enum { BAD_PARAMETER = 2000, UNSUPPORTED = 3000 };

struct Shape {
    int64_t n, c, h, w;
    int64_t at(int64_t image, int64_t channel, int64_t y, int64_t x) const {
        return ((image * c + channel) * h + y) * w + x;
    }
    bool lies_at(const float* start) const { return uintptr_t(start) % 16 == 0 && on_device(start, 4 * n * c * h * w); }
};

struct Window {
    int pads[2], strides[2], dilations[2], groups = 1, math = 0;
};
struct Choice {
    int algorithm, status;
    float time;
    size_t memory;
    int is_deterministic, math, reserved[3];
};

static bool fits(const Shape& x, const Shape& filter, const Window& window, const Shape& y) {
    auto outputs = [&](int axis, int64_t size, int64_t taps) {
        return 1 + (size + 2 * window.pads[axis] - ((taps - 1) * window.dilations[axis] + 1)) / window.strides[axis];
    };
    return has_context() && x.c == filter.c * window.groups && filter.n % window.groups == 0 && y.n == x.n &&
           y.c == filter.n && y.h == outputs(0, x.h, filter.h) && y.w == outputs(1, x.w, filter.w);
}

extern "C" {
size_t cudnnGetVersion() { return 90100; }
int cudnnCreate(void*** handle) { return has_context() ? *handle = new void*(), 0 : BAD_PARAMETER; }
int cudnnDestroy(void**) { return require(false, SPOILS_CAPTURES), 0; }
int cudnnSetStream(void** handle, void* stream) { return *handle = stream, 0; }

#define DESCRIPTOR(kind, Type) \
    int cudnnCreate##kind##Descriptor(Type** made) { return *made = new Type(), 0; } \
    int cudnnDestroy##kind##Descriptor(Type* made) { return delete made, 0; }
DESCRIPTOR(Tensor, Shape)
DESCRIPTOR(Filter, Shape)
DESCRIPTOR(Convolution, Window)

int cudnnSetTensor4dDescriptor(Shape& shape, int format, int type, int n, int c, int h, int w) {
    return shape = {n, c, h, w}, format == 0 && type == 0 && n > 0 && c > 0 && h > 0 && w > 0 ? 0 : BAD_PARAMETER;
}

int cudnnSetFilter4dDescriptor(Shape& shape, int type, int format, int k, int c, int h, int w) {
    return cudnnSetTensor4dDescriptor(shape, format, type, k, c, h, w);
}

int cudnnSetConvolution2dDescriptor(Window& window, int top, int left, int down, int across, int tall, int wide,
                                    int mode, int type) {
    return window = {{top, left}, {down, across}, {tall, wide}}, mode == 1 && type == 0 ? 0 : BAD_PARAMETER;
}

int cudnnSetConvolutionGroupCount(Window& window, int groups) { return window.groups = groups, 0; }
int cudnnSetConvolutionMathType(Window& window, int math) { return window.math = math, 0; }

// The first has failed, the second is not deterministic, and the third is Winograd's. The fourth needs math type 1, which is
// that of tensor cores.
int cudnnGetConvolutionForwardAlgorithm_v7(void*, Shape& x, Shape& filter, Window& window, Shape& y, int room,
                                           int* found, Choice* choices) {
    const Choice all[] = {
        {0, UNSUPPORTED, -1, 0, 1, 0, {}}, {2, 0, -1, 0, 0, 0, {}}, {6, 0, -1, 0, 1, 0, {}},
        {3, 0, -1, 0, 1, 1, {}},           {1, 0, -1, 0, 1, 0, {}}};
    memcpy(choices, all, (*found = std::min(room, 5)) * sizeof(Choice));
    return fits(x, filter, window, y) ? 0 : BAD_PARAMETER;
}

int cudnnGetConvolutionForwardWorkspaceSize(void*, Shape&, Shape&, Window&, Shape&, int, size_t* bytes) {
    return *bytes = 700, 0;
}

// Any math type but 3, CUDNN_FMA_MATH, allows TF32.
int cudnnConvolutionForward(void** handle, const float* alpha, Shape& x, const float* input, Shape& filter,
                            const float* weights, Window& window, int algorithm, void* workspace, size_t bytes,
                            const float* beta, Shape& y, float* result) {
    LOCKED;
    bool is_offered = algorithm == 1 || (algorithm == 3 && window.math == 1);
    if (!fits(x, filter, window, y) || !is_offered || !is_workspace(workspace, bytes, 700) || !x.lies_at(input) ||
        !filter.lies_at(weights) || !y.lies_at(result))
        return BAD_PARAMETER;
    return enqueue(
               *handle,
               [=, alpha = *alpha, beta = *beta] {
                   memset(workspace, 0xee, bytes);
                   for (int64_t index = 0; index < y.n * y.c * y.h * y.w; index++) {
                       int64_t column = index % y.w, row = index / y.w % y.h, output = index / y.w / y.h % y.c,
                               image = index / y.w / y.h / y.c;
                       int64_t first = output / (y.c / window.groups) * filter.c;
                       double sum = 0;
                       for (int64_t down = 0; down < filter.h; down++) {
                           for (int64_t across = 0; across < filter.w; across++) {
                               int64_t v = row * window.strides[0] + down * window.dilations[0] - window.pads[0];
                               int64_t u = column * window.strides[1] + across * window.dilations[1] - window.pads[1];
                               for (int64_t channel = 0; channel < filter.c && v >= 0 && v < x.h && u >= 0 && u < x.w;
                                    channel++) {
                                   sum += operand(input[x.at(image, first + channel, v, u)], window.math != 3) *
                                          operand(weights[filter.at(output, channel, down, across)], window.math != 3);
                               }
                           }
                       }
                       result[index] = alpha * sum + (beta == 0 ? 0 : beta * result[index]);
                   }
               })
               ? BAD_PARAMETER
               : 0;
}
}
