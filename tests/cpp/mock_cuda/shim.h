// What a kernel's text needs of CUDA to compile for the host. It includes no header, so that it compiles quickly.
#pragma once

namespace mock {

// builtins.cpp and grid.cpp define the functions, and `Kernel` and `Place` are those of grid.h.
inline constexpr const char* kShim = R"shim(
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __thread
#define __syncthreads() mock_barrier(__LINE__)
#define __shfl_xor_sync(mask, value, lanes) mock_shuffle(mask, value, lanes, __LINE__)
#define threadIdx (mock_place()->thread)
#define blockIdx (mock_place()->block)
#define blockDim (mock_place()->threads)
#define gridDim (mock_place()->blocks)
#define MOCK_INLINE inline __attribute__((always_inline))

struct uint3 { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };

namespace mock {
struct Place { uint3 thread, block, threads, blocks; };
struct Kernel { void (*run)(const void*); unsigned long argument_bytes; unsigned max_threads; };
template <class T> constexpr bool writes = true;
template <class T> constexpr bool writes<const T> = false;
template <class A> A argument_of(void (*)(const A&));
template <class A> A argument_of(void (*)(A));
template <auto kernel, class A> void run(const void* argument) { kernel(*(const A*)argument); }
template <auto kernel> constexpr Kernel describe(unsigned max_threads = 1024, unsigned = 0) {
  using A = decltype(argument_of(kernel));
  static_assert(sizeof(A) <= 32764, "the kernel uses too much parameter space");
  return {run<kernel, A>, sizeof(A), max_threads};
}
}

#pragma GCC visibility push(default)
extern "C" {
// Asking for its address makes a host thread's copy of the shared memory.
__thread char mock_shared;
const mock::Place* mock_place() __attribute__((const));
void* mock_reach(const void* address, unsigned bytes, unsigned alignment, bool writes);
void mock_barrier(int line);
float mock_shuffle(unsigned mask, float value, int lanes, int line);
float mock_from_half(unsigned short bits);
unsigned short mock_to_half(float x);
double mock_normcdfinv(double p);
float fabsf(float), sqrtf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sinf(float), cosf(float), tanf(float), tanhf(float), erff(float), floorf(float), ceilf(float), truncf(float);
float rintf(float), powf(float, float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
double fabs(double), sqrt(double), exp(double), log(double), log1p(double), tan(double), floor(double), ceil(double);
}
#pragma GCC visibility pop

template <class T> MOCK_INLINE T* reach(T* address) { return (T*)mock_reach(address, sizeof(T), alignof(T), mock::writes<T>); }
template <class T> MOCK_INLINE T __ldcg(const T* address) { return *address; }
template <class T> MOCK_INLINE T __ldg(const T* address) { return *address; }
MOCK_INLINE float from_half(unsigned short bits) { return mock_from_half(bits); }
MOCK_INLINE unsigned short to_half(float x) { return mock_to_half(x); }
MOCK_INLINE double normcdfinv(double p) { return mock_normcdfinv(p); }
MOCK_INLINE float rsqrtf(float x) { return 1.0f / sqrtf(x); }
MOCK_INLINE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
MOCK_INLINE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
MOCK_INLINE long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
// A launch's threads take turns on one thread of the host.
MOCK_INLINE void __threadfence() {}
MOCK_INLINE unsigned atomicInc(unsigned* counter, unsigned last) {
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}
)shim";

}  // namespace mock
