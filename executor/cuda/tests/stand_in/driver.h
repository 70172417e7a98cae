// What the stand-in libraries need of the stand-in driver.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

using Work = std::function<void()>;

extern std::recursive_mutex driver_lock;
#define LOCKED std::lock_guard guard(driver_lock)

bool has_context();
bool on_device(const void* pointer, size_t bytes);
int enqueue(void* stream, Work work);
float widen_f16(unsigned short bits);
unsigned short round_to_f16(float value);

inline void require(bool holds, const char* fault) {
    if (!holds) fprintf(stderr, "the stand-in GPU stopped: %s\n", fault), abort();
}
