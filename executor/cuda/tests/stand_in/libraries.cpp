// Stand-ins for NVRTC, cuBLASLt and cuDNN, which do what NVIDIA documents for the calls that we make, and no more.

#include "driver.h"

#include <dlfcn.h>

#include <map>
#include <numeric>

enum class Type { f32, f16, bf16 };

// Elements of one type at an address.
struct Floats {
    void* start;
    Type type;

    size_t size() const { return type == Type::f32 ? 4 : 2; }
    bool lie_on_device(int64_t count, uint64_t alignment) const {
        return alignment >= size() && uintptr_t(start) % alignment == 0 && on_device(start, size() * count);
    }

    // With `is_tf32`, an f32 loses the bits that TF32 does not have.
    double read(int64_t index, bool is_tf32 = false) const {
        if (type == Type::f32) {
            uint32_t bits = static_cast<uint32_t*>(start)[index];
            return __builtin_bit_cast(float, is_tf32 ? (bits + 0x1000) & ~0x1fffu : bits);
        }
        uint16_t bits = static_cast<uint16_t*>(start)[index];
        return type == Type::f16 ? widen_f16(bits) : __builtin_bit_cast(float, uint32_t(bits) << 16);
    }

    void write(int64_t index, float value) const {
        if (type == Type::f32) return void(static_cast<float*>(start)[index] = value);
        uint32_t bits = __builtin_bit_cast(uint32_t, value);
        uint16_t upper = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16) % 2) >> 16;
        static_cast<uint16_t*>(start)[index] = type == Type::f16 ? round_to_f16(value) : upper;
    }
};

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
    // NVRTC keeps its cache through private tables of the driver, which the stand-in lacks.
    std::vector<const char*> all(options, options + count);
    all.push_back("--no-cache");
    if (int failure = nvrtc(__func__, program->real, count + 1, all.data())) return failure;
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

enum { TYPE = 0, ROWS = 2, COLUMNS, LEADING, BATCH_COUNT, BATCH_OFFSET };
enum { COMPUTE = 0, TRANSPOSE_A = 3, TRANSPOSE_B, EPILOGUE = 7, BIAS };
enum { MOST_WORKSPACE = 1, SCHEMES = 3, ALIGNMENT_A = 5, ALIGNMENT_B, ALIGNMENT_C, ALIGNMENT_D };
enum { SUMS_IN_COMPUTE_TYPE = 2 };

static const std::map<int, Type> BLAS_TYPES = {{0, Type::f32}, {2, Type::f16}, {14, Type::bf16}};

struct Matrix {
    int64_t rows, columns, down, across, count, distance;
    Type type;

    Matrix(const Attributes& layout, bool transposed = false)
        : rows(layout[ROWS]),
          columns(layout[COLUMNS]),
          down(1),
          across(layout[LEADING]),
          count(layout[BATCH_COUNT]),
          distance(layout[BATCH_OFFSET]),
          type(BLAS_TYPES.at(layout[TYPE])) {
        if (transposed) std::swap(rows, columns), std::swap(down, across);
    }
    int64_t at(int64_t matrix, int64_t row, int64_t column) const {
        return matrix * distance + row * down + column * across;
    }
    bool lies_at(void* start, uint64_t alignment) const {
        return Floats{start, type}.lie_on_device(at(count - 1, rows - 1, columns - 1) + 1, alignment);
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
    *layout = new Attributes{{{TYPE, {4, type}},
                              {ROWS, {8, rows}},
                              {COLUMNS, {8, columns}},
                              {LEADING, {8, leading}},
                              {BATCH_COUNT, {4, 1}},
                              {BATCH_OFFSET, {8, 0}}}};
    return BLAS_TYPES.count(type) && rows > 0 && columns > 0 && leading >= int64_t(rows) ? 0 : INVALID;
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
    require(a.type == b.type && (d.type == a.type || d.type == Type::f32), "no product has these types");
    require(a.type == Type::f32 || description[COMPUTE] == 68, "TF32 is only for f32");
    require(d.type == Type::f32 || wish[SCHEMES] == SUMS_IN_COMPUTE_TYPE, "a split sum may be added in 16 bits");
    if (a.columns == 13) return *found = 0, d.columns == 1 ? INVALID : NOT_SUPPORTED;
    *result = {};
    for (int matrix = 0; matrix < 4; matrix++) result->algorithm.alignments[matrix] = wish[ALIGNMENT_A + matrix];
    // No preference covers the bias.
    result->algorithm.alignments[4] = 16;
    result->workspace = result->algorithm.workspace =
        a.columns < 16 ? 0 : std::min<int64_t>(1000, wish[MOST_WORKSPACE]);
    return *found = 1, 0;
}

// The bias has the type of D.
int cublasLtMatmul(void*, Attributes& description, const float* alpha, void* a_start, Attributes& a_layout,
                   void* b_start, Attributes& b_layout, const float* beta, void* c_start, Attributes& c_layout,
                   void* d_start, Attributes& d_layout, const Algorithm& algorithm, void* workspace, size_t bytes,
                   void* stream) {
    LOCKED;
    Matrix a(a_layout, description[TRANSPOSE_A]), b(b_layout, description[TRANSPOSE_B]), c(c_layout), d(d_layout);
    Floats left{a_start, a.type}, right{b_start, b.type}, added{c_start, c.type}, result{d_start, d.type};
    Floats bias{reinterpret_cast<void*>(description[BIAS]), d.type};
    bool has_bias = description[EPILOGUE] == 4, is_tf32 = description[COMPUTE] == 77;
    auto& needs = algorithm.alignments;
    if (!has_context() || d.count > 65535 || !a.lies_at(a_start, needs[0]) || !b.lies_at(b_start, needs[1]) ||
        !c.lies_at(c_start, needs[2]) || !d.lies_at(d_start, needs[3]) ||
        !is_workspace(workspace, bytes, algorithm.workspace) || (has_bias && !bias.lie_on_device(d.rows, needs[4])))
        return INVALID;
    auto multiply = [=, alpha = *alpha, beta = *beta] {
        if (bytes) memset(workspace, 0xee, bytes);
        std::vector<double> line(a.columns);
        for (int64_t matrix = 0; matrix < d.count; matrix++) {
            std::vector<double> columns(b.rows * b.columns);
            for (size_t index = 0; index < columns.size(); index++) {
                columns[index] = right.read(b.at(matrix, index % b.rows, index / b.rows), is_tf32);
            }
            for (int64_t row = 0; row < d.rows; row++) {
                for (int64_t step = 0; step < a.columns; step++) line[step] = left.read(a.at(matrix, row, step), is_tf32);
                for (int64_t column = 0; column < d.columns; column++) {
                    double sum = alpha * std::inner_product(line.begin(), line.end(), &columns[column * b.rows], 0.0);
                    if (beta != 0) sum += beta * added.read(c.at(matrix, row, column));
                    result.write(d.at(matrix, row, column), has_bias ? sum + bias.read(row) : sum);
                }
            }
        }
    };
    return enqueue(stream, multiply) ? INVALID : 0;
}
}

// ---- cuDNN: cross-correlation of NCHW floats ----

enum { BAD_PARAMETER = 2000, UNSUPPORTED = 3000 };

static const std::map<int, Type> DNN_TYPES = {{0, Type::f32}, {2, Type::f16}, {9, Type::bf16}};

struct Shape {
    int64_t n, c, h, w;
    Type type;
    int64_t at(int64_t image, int64_t channel, int64_t y, int64_t x) const {
        return ((image * c + channel) * h + y) * w + x;
    }
    bool lies_at(void* start) const { return Floats{start, type}.lie_on_device(n * c * h * w, 16); }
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
    if (x.type != filter.type || x.type != y.type) return false;
    return has_context() && x.c == filter.c * window.groups && filter.n % window.groups == 0 && y.n == x.n &&
           y.c == filter.n && y.h == outputs(0, x.h, filter.h) && y.w == outputs(1, x.w, filter.w);
}

extern "C" {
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
    if (format != 0 || !DNN_TYPES.count(type) || n <= 0 || c <= 0 || h <= 0 || w <= 0) return BAD_PARAMETER;
    return shape = {n, c, h, w, DNN_TYPES.at(type)}, 0;
}

int cudnnSetFilter4dDescriptor(Shape& shape, int type, int format, int k, int c, int h, int w) {
    return cudnnSetTensor4dDescriptor(shape, format, type, k, c, h, w);
}

// The type is that of the sums, which must be f32.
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
int cudnnConvolutionForward(void** handle, const float* alpha, Shape& x, void* x_start, Shape& filter,
                            void* filter_start, Window& window, int algorithm, void* workspace, size_t bytes,
                            const float* beta, Shape& y, void* y_start) {
    LOCKED;
    bool is_offered = algorithm == 1 || (algorithm == 3 && window.math == 1), is_tf32 = window.math != 3;
    if (!fits(x, filter, window, y) || !is_offered || !is_workspace(workspace, bytes, 700) || !x.lies_at(x_start) ||
        !filter.lies_at(filter_start) || !y.lies_at(y_start))
        return BAD_PARAMETER;
    Floats input{x_start, x.type}, weights{filter_start, filter.type}, result{y_start, y.type};
    auto convolve = [=, alpha = *alpha, beta = *beta] {
        memset(workspace, 0xee, bytes);
        for (int64_t index = 0; index < y.n * y.c * y.h * y.w; index++) {
            int64_t column = index % y.w, row = index / y.w % y.h, plane = index / y.w / y.h;
            int64_t output = plane % y.c, image = plane / y.c, first = output / (y.c / window.groups) * filter.c;
            double sum = 0;
            for (int64_t down = 0; down < filter.h; down++) {
                for (int64_t across = 0; across < filter.w; across++) {
                    int64_t v = row * window.strides[0] + down * window.dilations[0] - window.pads[0];
                    int64_t u = column * window.strides[1] + across * window.dilations[1] - window.pads[1];
                    if (v < 0 || v >= x.h || u < 0 || u >= x.w) continue;
                    for (int64_t channel = 0; channel < filter.c; channel++) {
                        sum += input.read(x.at(image, first + channel, v, u), is_tf32) *
                               weights.read(filter.at(output, channel, down, across), is_tf32);
                    }
                }
            }
            result.write(index, alpha * sum + (beta == 0 ? 0 : beta * result.read(index)));
        }
    };
    return enqueue(*handle, convolve) ? BAD_PARAMETER : 0;
}
}
