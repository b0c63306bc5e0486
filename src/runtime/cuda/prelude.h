// The device code that every kernel's text follows.
#pragma once

namespace plait::cuda {

// A host that runs the text supplies CUDA's built-ins, `reach`, and the two conversions of float16.
inline constexpr const char* kPrelude = R"cuda(
typedef long long i64;
typedef unsigned long long u64;
#define FN __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
struct flag { unsigned char byte; };

#ifdef __CUDACC_RTC__
template <class T> FN T* reach(T* address) { return address; }
FN float from_half(unsigned short h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
FN unsigned short to_half(float x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
#endif

FN float value_of(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
FN float value_of(f16 x) { return from_half(x.bits); }
FN float value_of(flag x) { return x.byte != 0 ? 1.0f : 0.0f; }
template <class T> FN T value_of(T x) { return x; }

template <class S, class T> FN S element_of(T x) { return (S)x; }
template <> FN f16 element_of<f16, float>(float x) { return {to_half(x)}; }
template <> FN flag element_of<flag, float>(float x) { return {(unsigned char)(x != 0.0f)}; }
template <> FN bf16 element_of<bf16, float>(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(both) : "f"(x));
  return {(unsigned short)(both >> 16)};
#else
  const unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <class T> FN T larger(T a, T b) { return a != a || a > b ? a : b; }
template <class T> FN T smaller(T a, T b) { return a != a || a < b ? a : b; }
FN float plus(float a, float b) { return a + b; }
template <class T> FN T clamped(T x, T last) { return x < 0 ? 0 : x < last ? x : last; }

template <class S, int N> struct alignas(sizeof(S) * N) Pack { S at[N]; };

// A load is never skipped, so that all of a thread's loads are in flight at once. Past the row's end it reads some
// other element, or the rest of an aligned vector, which no store and no sum takes.
template <bool dense, class S, class T, int N, class Column>
FN void load(T (&to)[N], const S* row, Column column, Column width, i64 step) {
  if constexpr (dense) {
    const Pack<S, N> pack = *reach((const Pack<S, N>*)(row + clamped<Column>(column, (width - 1) / N * N)));
    EACH(i, N) to[i] = value_of(pack.at[i]);
  } else {
    EACH(i, N) to[i] = value_of(*reach(row + clamped<Column>(column + i, width - 1) * step));
  }
}

template <bool dense, class S, class T, int N, class Column>
FN void store(const T (&from)[N], S* row, Column column, Column width, i64 step) {
  if constexpr (dense) {
    if (column + N <= width) {
      Pack<S, N> pack;
      EACH(i, N) pack.at[i] = element_of<S, T>(from[i]);
      *reach((Pack<S, N>*)(row + column)) = pack;
      return;
    }
  }
  if (column >= width) return;
  EACH(i, N) if (column + i < width) *reach(row + (column + i) * step) = element_of<S, T>(from[i]);
}

// Two elements' bits: see kernels/philox.h.
struct Bits { u64 even, odd; };
FN Bits philox(u64 seed, u64 call, u64 pair) {
  unsigned a = (unsigned)pair, b = (unsigned)(pair >> 32), c = (unsigned)call, d = (unsigned)(call >> 32);
  EACH(round, 10) {
    const u64 x = (u64)a * 0xD2511F53u, y = (u64)c * 0xCD9E8D57u;
    a = (unsigned)(y >> 32) ^ b ^ ((unsigned)seed + round * 0x9E3779B9u);
    c = (unsigned)(x >> 32) ^ d ^ ((unsigned)(seed >> 32) + round * 0xBB67AE85u);
    b = (unsigned)y, d = (unsigned)x;
  }
  return {(u64)a << 32 | b, (u64)c << 32 | d};
}
FN u64 random_bits(u64 seed, u64 call, i64 index) {
  const Bits bits = philox(seed, call, (u64)index >> 1);
  return index & 1 ? bits.odd : bits.even;
}

// With `paired`, the first index is even and the step is 1.
template <bool paired, int N> FN void bernoulli(float (&to)[N], i64 seed, i64 call, i64 threshold, i64 first, i64 step) {
  if (paired) {
    EACH(i, N / 2) {
      const Bits bits = philox(seed, call, ((u64)first >> 1) + i);
      to[2 * i] = (i64)(bits.even >> 12) < threshold, to[2 * i + 1] = (i64)(bits.odd >> 12) < threshold;
    }
  } else {
    EACH(i, N) to[i] = (i64)(random_bits(seed, call, first + i * step) >> 12) < threshold;
  }
}

// Over each LANES neighbouring threads. Beyond a warp it takes two calls with a barrier between them.
template <int LANES, float (*combine)(float, float)> FN float reduce_in_warp(float x, float* shared) {
  EACH(bit, 5) if (16 >> bit < LANES) x = combine(x, __shfl_xor_sync(~0u, x, 16 >> bit));
  if (LANES > 32 && threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = x;
  return x;
}
template <int N, float (*combine)(float, float)> FN float pairwise(const float* x) {
  if constexpr (N == 1) return x[0];
  else return combine(pairwise<N / 2, combine>(x), pairwise<N - N / 2, combine>(x + N / 2));
}
template <int LANES, float (*combine)(float, float)> FN float reduce_warps(const float* shared) {
  return pairwise<LANES / 32, combine>(shared + threadIdx.x / LANES * (LANES / 32));
}

// Adds up the rows of `partials`, of which this block has written row `own`, and hands each column's sum to `finish`.
// The last block of each 16 to arrive adds those up into a row of the next level, so the order of the sum is fixed.
template <int THREADS, int WIDTH, class Finish>
FN void add_up(float* partials, unsigned* counters, unsigned count, unsigned own, Finish finish) {
  __shared__ bool is_last;
  while (true) {
    const unsigned group = own / 16, groups = (count + 15) / 16, size = count - group * 16 < 16 ? count - group * 16 : 16;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(reach(counters + group), size - 1) == size - 1;
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    for (int column = threadIdx.x * 4; column < WIDTH; column += THREADS * 4) {
      float sum[4] = {};
      _Pragma("unroll 8") for (unsigned i = 0; i < size; ++i) {
        const float4 part = __ldcg(reach((const float4*)(partials + (group * 16 + i) * WIDTH + column)));
        sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
      }
      if (groups > 1) store<true>(sum, partials + (count + group) * WIDTH, column, WIDTH, 1);
      EACH(i, 4) if (groups == 1) finish(column + i, sum[i]);
    }
    if (groups == 1) return;
    partials += count * WIDTH, counters += groups, count = groups, own = group;
  }
}
)cuda";

}  // namespace plait::cuda
