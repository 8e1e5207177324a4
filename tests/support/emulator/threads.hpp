// Runs a translated PTX kernel. Each GPU thread is a coroutine: `resume` runs it until it ends, reaches
// a barrier or is pre-empted. Blocks run one at a time in random order, and their threads interleave.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef u8 b8;
typedef u16 b16;
typedef u32 b32;
typedef u64 b64;
typedef float f32;
typedef double f64;
typedef bool pred;

const u32 MAX_THREADS = 1024;
enum Stop { ENDED, AT_BARRIER, PREEMPTED };

struct Thread {
    u64 registers[REGISTERS];
    u32 id;
    int resume_at;
};

struct Extent {
    u64 start, stop;
};

static const u64* parameters;
static const Extent* extents;
static u32 extent_count, block_id, block_count, block_size;
static u64 random_state;

static Stop resume(Thread& thread);

static inline u32 random_below(u32 bound) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 32) * bound >> 32;
}

// A register holds 64 bits, and each instruction says how to read them.
template <class T>
static inline T as(u64 word) {
    T value;
    memcpy(&value, &word, sizeof value);
    return value;
}

template <class T>
static inline u64 bits(T value) {
    return value;  // Signed integers extend, as a narrow load into a wide register does.
}
static inline u64 bits(f32 value) { return *(u32*)&value; }
static inline u64 bits(f64 value) { return *(u64*)&value; }

// A GPU clamps a float to the integer's range, where C++ leaves the result undefined.
template <class T>
static inline T saturate(f64 value) {
    const bool is_signed = T(-1) < 0;
    const T top = ~u64(0) >> (64 - 8 * sizeof(T) + is_signed), bottom = is_signed ? -top - 1 : 0;
    if (value != value) return sizeof(T) == 8 ? T(u64(1) << 63) : 0;
    return value >= f64(top) ? top : value <= f64(bottom) ? bottom : T(value);
}

static inline u32 at_most(u32 value, u32 limit) { return value < limit ? value : limit; }
static inline u64 low_bits(u32 count) { return (u128(1) << at_most(count, 64)) - 1; }

static __attribute__((noinline)) void* checked(u64 address, u64 size) {
    if (address % size) throw "misaligned access";
    for (u32 k = 0; k < extent_count; ++k)
        if (extents[k].start <= address && address < extents[k].stop && size <= extents[k].stop - address)
            return (void*)address;
    throw "out-of-bounds access";
}

// Each macro ends the thread's turn, and marks where its next turn begins.
#define YIELD(point, why)     \
    thread.resume_at = point; \
    return why;               \
    case point:;
#define MAYBE_PREEMPT(point) \
    if (random_below(8) == 0) { YIELD(point, PREEMPTED) }

static void run_block() {
    static Thread threads[MAX_THREADS];
    static Thread* running[MAX_THREADS];
    for (u32 t = 0; t < block_size; ++t) threads[t].id = t, threads[t].resume_at = 0;
    for (;;) {
        u32 ended = 0;
        for (u32 t = 0; t < block_size; ++t) running[t] = &threads[t];
        for (u32 left = block_size; left;) {
            u32 pick = random_below(left);
            Stop stop = resume(*running[pick]);
            ended += stop == ENDED;
            if (stop != PREEMPTED) running[pick] = running[--left];
        }
        if (ended == block_size) return;
        for (u32 t = 0; t < block_size; ++t)
            if (ended || threads[t].resume_at != threads[0].resume_at) throw "divergent barrier";
    }
}

// Returns null, or what went wrong.
extern "C" const char* launch(u32 blocks, u32 threads, const u64* words, const Extent* arrays,
                              u32 array_count, u64 seed) {
    if (blocks < 1 || threads < 1 || threads > MAX_THREADS) return "invalid launch shape";
    parameters = words, extents = arrays, extent_count = array_count;
    block_count = blocks, block_size = threads, random_state = seed;
    const char* problem = nullptr;
    u32* order = new u32[blocks]();
    for (u32 k = 0; k < blocks; ++k) {
        u32 other = random_below(k + 1);
        order[k] = order[other], order[other] = k;
    }
    try {
        for (u32 k = 0; k < blocks; ++k) block_id = order[k], run_block();
    } catch (const char* message) {
        problem = message;
    }
    delete[] order;
    return problem;
}
