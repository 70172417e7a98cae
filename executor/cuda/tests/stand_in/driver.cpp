// A stand-in for libcuda, for tests on a machine with no GPU. With libraries.cpp, it is one shared object.
//
// Device memory is host memory that starts as NaN. Queued work runs as late as it can, when something waits for it, so
// a missing wait gives a wrong result. What a real driver forbids during a capture is an error here too.

#include "driver.h"
#include "kernel.h"

#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <set>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NO_BINARY = 209, INVALID_HANDLE = 400, NOT_READY = 600 };
enum { UNSUPPORTED_IN_CAPTURE = 900, UNJOINED = 904, ISOLATION = 905 };

std::recursive_mutex driver_lock;

// Products widen each weight many times, and a processor may have no instruction for it.
float widen_f16(unsigned short bits) {
    static const std::vector<float> all = [] {
        std::vector<float> values;
        for (unsigned each = 0; each < 1 << 16; each++) values.push_back(__builtin_bit_cast(_Float16, uint16_t(each)));
        return values;
    }();
    return all[bits];
}

unsigned short round_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

// ---- A block's threads ----

Index threadIdx, blockIdx;

enum class State { at_shuffle, at_barrier, done };
struct Fiber {
    void* resume[5];
    State state;
    unsigned long long sent, received;
    int lane_mask;
};
static Fiber fibers[1024];
static void* scheduler[5];
static void (*thread_body)(const void*);
static const void* thread_arguments;

__attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void transfer(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void suspend(State state) {
    fibers[threadIdx.x].state = state;
    transfer(fibers[threadIdx.x].resume, scheduler);
}

void __syncthreads() { suspend(State::at_barrier); }

unsigned long long shuffle(unsigned long long bits, int lane_mask) {
    Fiber& own = fibers[threadIdx.x];
    own.sent = bits, own.lane_mask = lane_mask;
    suspend(State::at_shuffle);
    return own.received;
}

__attribute__((noipa)) static void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(1 << 16), 0, 1 << 16};
    makecontext(
        &context,
        [] {
            for (;; thread_body(thread_arguments)) suspend(State::done);
        },
        0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Each warp runs as far as it can before the next starts, which is what shows a missing barrier.
static void run_block(unsigned threads, bool backwards) {
    static unsigned started = 0;
    for (; started < threads; started++) threadIdx.x = started, start_fiber();
    auto nth = [&](unsigned number, unsigned count) { return backwards ? count - 1 - number : number; };
    do {
        for (unsigned turn = 0; turn < threads / 32; turn++) {
            Fiber* warp = &fibers[32 * nth(turn, threads / 32)];
            do {
                for (unsigned lane = 0; lane < 32; lane++) {
                    threadIdx.x = warp - fibers + nth(lane, 32);
                    transfer(scheduler, fibers[threadIdx.x].resume);
                }
                for (unsigned lane = 0; lane < 32; lane++) {
                    require(warp[lane].state == warp->state, "a warp's threads parted at a shuffle or a barrier");
                    warp[lane].received = warp[(lane ^ warp[lane].lane_mask) % 32].sent;
                }
            } while (warp->state == State::at_shuffle);
        }
        for (unsigned first = 0; first < threads; first += 32) {
            require(fibers[first].state == fibers->state, "a warp missed a barrier");
        }
    } while (fibers->state == State::at_barrier);
}

// ---- Streams ----

struct Stream;
struct Capture {
    std::vector<Work> works;
    std::set<Stream*> streams;
};

struct Stream {
    std::deque<Work> queue;
    size_t finished = 0;
    bool is_destroyed = false;
    std::shared_ptr<Capture> capture;
    // In a capture: one more than the number of its own last work, and of the last that it follows on each stream.
    std::map<Stream*, size_t> follows;

    void run_until(size_t count) {
        for (; finished < count; finished++) {
            Work work = std::move(queue.front());
            queue.pop_front();
            work();
        }
    }
    size_t queued() const { return finished + queue.size(); }
};

using Time = std::chrono::steady_clock::time_point;

struct Event {
    Stream* stream = nullptr;
    size_t count = 0;
    std::weak_ptr<Capture> capture;
    std::map<Stream*, size_t> follows;
    // When its stream reached it, unless it was made without timing.
    std::shared_ptr<Time> time;
};
struct Allocation {
    size_t bytes;
    bool is_device;
};

static std::set<Stream*> streams;
static std::map<const char*, Allocation> allocations;
static thread_local bool is_current, is_capturing;

bool has_context() { return is_current; }

static Stream* find(void* handle) {
    static Stream* legacy = *streams.insert(new Stream).first;
    // 0 to 2 are the default streams.
    Stream* stream = uintptr_t(handle) <= 2 ? legacy : static_cast<Stream*>(handle);
    return streams.count(stream) && !stream->is_destroyed ? stream : nullptr;
}

int enqueue(void* handle, Work work) {
    Stream* stream = find(handle);
    if (!stream) return INVALID_HANDLE;
    if (!stream->capture) return stream->queue.push_back(work), 0;
    stream->capture->works.push_back(work);
    stream->follows[stream] = stream->capture->works.size();
    return 0;
}

static bool lies_in(const void* pointer, size_t bytes, bool is_device) {
    auto after = allocations.upper_bound(static_cast<const char*>(pointer));
    if (after == allocations.begin()) return false;
    auto& [start, allocation] = *--after;
    return allocation.is_device == is_device && static_cast<const char*>(pointer) + bytes <= start + allocation.bytes;
}

bool on_device(const void* pointer, size_t bytes) { return bytes == 0 || lies_in(pointer, bytes, true); }

static void run_everything() {
    for (Stream* stream : streams) stream->run_until(stream->queued());
}

static int allocate(void** pointer, size_t bytes, bool is_device) {
    if (bytes == 0) return INVALID_VALUE;
    if (bytes >> 34 || !(*pointer = aligned_alloc(256, (bytes + 255) / 256 * 256))) return 2;
    allocations[static_cast<char*>(memset(*pointer, 0xff, bytes))] = {bytes, is_device};
    return 0;
}

static int release(void* pointer) {
    run_everything();
    return allocations.erase(static_cast<char*>(pointer)) ? free(pointer), 0 : INVALID_VALUE;
}

struct Module {
    std::string source;
    void (*run_thread)(const void*);
    size_t argument_bytes;
    unsigned launches;
};

#define CALL \
    LOCKED; \
    if (!is_current) return INVALID_CONTEXT
#define BLOCKING_CALL \
    CALL; \
    if (is_capturing) return UNSUPPORTED_IN_CAPTURE
#define STREAM(handle) \
    Stream* stream = find(handle); \
    if (!stream) return INVALID_HANDLE

extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuCtxGetDevice(int* device) {
    CALL;
    return *device = 0, 0;
}
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &streams, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxGetCurrent(void** context) { return *context = is_current ? &streams : nullptr, 0; }
int cuCtxSetCurrent(void* context) { return is_current = context == &streams, 0; }
int cuCtxSynchronize() {
    BLOCKING_CALL;
    return run_everything(), 0;
}

// The compute capability, which is 9.0.
int cuDeviceGetAttribute(int* value, int attribute, int) {
    return attribute == 75 || attribute == 76 ? *value = attribute == 75 ? 9 : 0, 0 : INVALID_VALUE;
}

int cuMemAlloc_v2(void** pointer, size_t bytes) {
    BLOCKING_CALL;
    return allocate(pointer, bytes, true);
}
int cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
    BLOCKING_CALL;
    return allocate(pointer, bytes, false);
}
int cuMemFree_v2(void* pointer) {
    BLOCKING_CALL;
    return release(pointer);
}
int cuMemFreeHost(void* pointer) {
    BLOCKING_CALL;
    return release(pointer);
}

int cuStreamCreate(Stream** stream, unsigned) {
    CALL;
    return streams.insert(*stream = new Stream), 0;
}
int cuStreamDestroy_v2(void* handle) {
    CALL;
    STREAM(handle);
    return stream->is_destroyed = true, 0;
}
int cuStreamSynchronize(void* handle) {
    BLOCKING_CALL;
    STREAM(handle);
    return stream->run_until(stream->queued()), 0;
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void* handle) {
    CALL;
    if (!on_device(to, bytes) || !on_device(from, bytes)) return INVALID_VALUE;
    return enqueue(handle, [=] { memcpy(to, from, bytes); });
}

static const char* PAGEABLE = "a copy with pageable memory may make the host wait for its stream";

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* handle) {
    CALL;
    require(lies_in(to, bytes, false), PAGEABLE);
    return on_device(from, bytes) ? enqueue(handle, [=] { memcpy(to, from, bytes); }) : INVALID_VALUE;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* handle) {
    CALL;
    require(lies_in(from, bytes, false), PAGEABLE);
    return on_device(to, bytes) ? enqueue(handle, [=] { memcpy(to, from, bytes); }) : INVALID_VALUE;
}

int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void* handle) {
    CALL;
    return on_device(to, bytes) ? enqueue(handle, [=] { memset(to, value, bytes); }) : INVALID_VALUE;
}

int cuEventCreate(Event** event, unsigned flags) {
    CALL;
    const unsigned DISABLE_TIMING = 2;
    *event = new Event;
    if (!(flags & DISABLE_TIMING)) (*event)->time = std::make_shared<Time>();
    return 0;
}
int cuEventDestroy_v2(Event* event) {
    CALL;
    return delete event, 0;
}

int cuEventRecord(Event* event, void* handle) {
    CALL;
    STREAM(handle);
    auto time = event->time;
    if (time && !stream->capture) enqueue(handle, [=] { *time = std::chrono::steady_clock::now(); });
    return *event = {stream, stream->queued(), stream->capture, stream->follows, time}, 0;
}

// Only the older of its two names, as in a driver before 12.8.
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    CALL;
    for (Event* event : {start, end}) {
        if (!event->time || !event->stream) return INVALID_HANDLE;
        if (event->stream->finished < event->count) return NOT_READY;
    }
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), 0;
}

int cuEventSynchronize(Event* event) {
    BLOCKING_CALL;
    if (event->stream) event->stream->run_until(event->count);
    return 0;
}

// Asking makes a little progress, so that asking for ever ends.
int cuEventQuery(Event* event) {
    BLOCKING_CALL;
    if (!event->stream || event->stream->finished >= event->count) return 0;
    return event->stream->run_until(event->stream->finished + 1), NOT_READY;
}

int cuStreamWaitEvent(void* handle, Event* event, unsigned) {
    CALL;
    STREAM(handle);
    auto capture = event->capture.lock();
    if (stream->capture && stream->capture != capture) return ISOLATION;
    if (!capture)
        return enqueue(handle, [other = event->stream, count = event->count] {
            if (other) other->run_until(count);
        });
    stream->capture = capture;
    capture->streams.insert(stream);
    for (auto [other, count] : event->follows) stream->follows[other] = std::max(stream->follows[other], count);
    return 0;
}

int cuStreamIsCapturing(void* handle, int* status) {
    CALL;
    STREAM(handle);
    return *status = stream->capture != nullptr, 0;
}

int cuStreamBeginCapture_v2(void* handle, int) {
    BLOCKING_CALL;
    STREAM(handle);
    if (stream->capture || uintptr_t(handle) <= 1) return UNSUPPORTED_IN_CAPTURE;
    stream->capture = std::make_shared<Capture>(Capture{{}, {stream}});
    return is_capturing = true, 0;
}

using Graph = std::shared_ptr<std::vector<Work>>;

int cuStreamEndCapture(void* handle, Graph** graph) {
    CALL;
    STREAM(handle);
    auto [capture, follows] = std::pair(stream->capture, stream->follows);
    if (!capture || !is_capturing) return INVALID_VALUE;
    bool is_joined = true;
    for (Stream* other : capture->streams) {
        is_joined = is_joined && follows[other] == other->follows[other];
        other->capture.reset(), other->follows.clear();
    }
    is_capturing = false;
    return is_joined ? *graph = new Graph(new std::vector<Work>(capture->works)), 0 : UNJOINED;
}

int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    CALL;
    return *executable = new Graph(*graph), 0;
}
int cuGraphDestroy(Graph* graph) {
    CALL;
    return delete graph, 0;
}
int cuGraphExecDestroy(Graph* graph) {
    CALL;
    return delete graph, 0;
}

int cuGraphLaunch(Graph* graph, void* handle) {
    CALL;
    return enqueue(handle, [works = *graph] {
        for (auto& work : *works) work();
    });
}

// The stand-in for NVRTC gives the source as the image.
int cuModuleLoadData(Module** module, const char* image) {
    BLOCKING_CALL;
    return *module = new Module{image, nullptr, 0, 0}, 0;
}
int cuModuleUnload(Module* module) {
    BLOCKING_CALL;
    return run_everything(), delete module, 0;
}

// Compiles the source for the host, once. Only the module is touched, so others need not wait.
int cuModuleGetFunction(Module** function, Module* module, const char* name) {
    if (!is_current || is_capturing) return INVALID_CONTEXT;
    std::string stem = FOLDER "/" + std::string(name) + std::to_string(std::hash<std::string>()(module->source));
    if (access((stem + ".so").c_str(), F_OK) != 0) {
        std::string own = stem + "-" + std::to_string(gettid());
        std::ofstream(own + ".cu") << module->source;
        std::string command =
            "g++ -std=c++17 -shared -fPIC -pipe -ffp-contract=off -fsanitize-undefined-trap-on-error"
            " -fsanitize=bounds,shift,integer-divide-by-zero,signed-integer-overflow,float-cast-overflow"
            " -x c++ '" SOURCES "/kernel.h' -x none '" FOLDER "/libcuda.so' -DENTRY=" +
            std::string(name) + " '-DSOURCE=\"" + own + ".cu\"' -o '" + own + "'";
        if (system(command.c_str()) != 0) return NO_BINARY;
        rename((own + ".cu").c_str(), (stem + ".cu").c_str()), rename(own.c_str(), (stem + ".so").c_str());
    }
    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    require(library, library ? "" : dlerror());
    module->run_thread = reinterpret_cast<void (*)(const void*)>(dlsym(library, "run_thread"));
    module->argument_bytes = *static_cast<size_t*>(dlsym(library, "argument_bytes"));
    return *function = module, 0;
}

int cuLaunchKernel(Module* function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void* handle, char** arguments, void** extra) {
    CALL;
    if (!blocks || !threads || threads > 1024 || function->argument_bytes > 4096) return INVALID_VALUE;
    require(y * z * block_y * block_z == 1 && threads % 32 == 0 && !shared_bytes && !extra,
            "this launch is not modelled");
    return enqueue(handle, [=, bytes = std::vector<char>(*arguments, *arguments + function->argument_bytes)] {
        thread_body = function->run_thread, thread_arguments = bytes.data();
        bool backwards = function->launches++ % 2;
        for (unsigned block = 0; block < blocks; block++) {
            blockIdx.x = backwards ? blocks - 1 - block : block;
            run_block(threads, backwards);
        }
    });
}
}
