// What the body of a cupy.ElementwiseKernel expects from CUDA and CuPy, for the host compiler.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __forceinline__ inline

static inline unsigned int __umulhi(unsigned int a, unsigned int b) { return uint64_t(a) * b >> 32; }

static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

static inline double __longlong_as_double(long long bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

struct Buffer {
    void* data;
    ptrdiff_t size;
};

// Stands for CuPy's CArray, and checks every access.
template <class T>
struct Checked {
    Buffer buffer;

    ptrdiff_t size() const { return buffer.size; }

    T& operator[](ptrdiff_t index) const {
        if (index < 0 || index >= buffer.size) throw "out-of-bounds access";
        if (uintptr_t(buffer.data) % sizeof(T)) throw "misaligned access";
        return static_cast<T*>(buffer.data)[index];
    }
};

// Visits every element once, in a scattered order: the step is a prime above any size that is tested.
#define FOR_EACH_ELEMENT(i, size, seed)                                        \
    for (ptrdiff_t _left = size, _step = 4294967311 % size, _at = seed % size; \
         _left-- > 0; _at += _step - (_at + _step >= size ? size : 0))         \
        if (const ptrdiff_t i = _at; true)
