// What generated code builds on. It includes no header, since a user's machine may have none.
#define INLINE __device__ __forceinline__
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
using Index = long long;
constexpr int WARP = 32;

#ifdef __CUDACC__  // Elsewhere, whoever compiles this supplies these.
INLINE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

INLINE void idle() {}

struct Half {
  unsigned short bits;
  Half() = default;
  INLINE explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  INLINE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
#endif

INLINE float from_bits(unsigned bits) { return __uint_as_float(bits); }

struct BFloat {
  unsigned short bits;
  BFloat() = default;
  INLINE explicit BFloat(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const unsigned word = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float x;
    asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(bits));  // One instruction, where a shift takes two.
    return x;
#else
    return from_bits(unsigned(bits) << 16);
#endif
  }
};

// Where an array's elements are, in bytes. A lagged input reads its edge at one step of one chunk.
struct Access {
  Index offset, column, time, chunk, lanes[RANK], edge_chunk, edge_step;
};

// A lane is one channel of one sequence. `shape` is that of the space of lanes.
struct Layout {
  Index lanes, shape[RANK], chunks, steps;
  Access arrays[ARRAYS];
};

// The address of each array, or the bits of a number. As pointers, they are known to lead to global memory.
struct Words {
  char* at[WORDS];
};

struct Place {
  Index chunk, index[RANK];

  INLINE Place(const Layout& layout, Index lane, Index chunk) : chunk(chunk) {
    EACH(i, RANK - 1) {
      index[RANK - 1 - i] = lane % layout.shape[RANK - 1 - i];
      lane /= layout.shape[RANK - 1 - i];
    }
    index[0] = lane;
  }

  INLINE char* in(char* address, const Access& array) const {
    address += array.offset + chunk * array.chunk;
    EACH(i, RANK) address += index[i] * array.lanes[i];
    return address;
  }
};
