// Enough of CUDA to run the generated kernels on a CPU. A block is a system thread, so that shared memory
// is thread-local, and its CUDA threads are coroutines that yield to each other at every barrier.
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(claim) ((claim) ? (void)0 : abort())
#define __shared__ static thread_local
using Half = _Float16;

struct Dimension { unsigned x; };
static thread_local Dimension threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

inline void prefetch(const char*) {}
inline void idle() { usleep(100); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
template <class T> T atomicAdd(T* to, T value) { return __atomic_fetch_add(to, value, __ATOMIC_SEQ_CST); }
template <class T> void atomicMax(T* to, T value) {
  T old = *to;
  while (old < value && !__atomic_compare_exchange_n(to, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
}

struct Block {
  unsigned index, blocks, threads;
  void (*kernel)(void**);
  void** arguments;
  jmp_buf scheduler, *fibres;
  unsigned running;
  int votes, outcome;
};
static thread_local Block* this_block;

// Switching by `_longjmp` needs no system call, as `swapcontext` does.
static void __syncthreads() {
  if (!_setjmp(this_block->fibres[threadIdx.x])) _longjmp(this_block->scheduler, 1);
}
inline int __syncthreads_or(int vote) {
  this_block->votes |= vote;
  __syncthreads();
  return this_block->outcome;
}

// Every thread of the block must take part.
template <class T> T __shfl_xor_sync(unsigned, T value, int reach) {
  static thread_local T offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ reach];
  __syncthreads();
  return value;
}

static void run_thread() {
  __syncthreads();
  this_block->kernel(this_block->arguments), --this_block->running;
  _longjmp(this_block->scheduler, 1);
}

static void* run_block(void* pointer) {
  constexpr size_t STACK = 1 << 16;
  Block& block = *(this_block = static_cast<Block*>(pointer));
  blockIdx.x = block.index, blockDim.x = block.running = block.threads, gridDim.x = block.blocks;
  char* stacks = static_cast<char*>(malloc(block.threads * STACK));
  block.fibres = static_cast<jmp_buf*>(malloc(block.threads * sizeof(jmp_buf)));
  ucontext_t start;
  getcontext(&start);
  for (threadIdx.x = 0; threadIdx.x < block.threads; ++threadIdx.x) {
    start.uc_stack.ss_sp = stacks + threadIdx.x * STACK, start.uc_stack.ss_size = STACK, start.uc_link = nullptr;
    makecontext(&start, run_thread, 0);
    if (!_setjmp(block.scheduler)) setcontext(&start);
  }
  for (bool forward = true; block.running; forward = !forward) {  // Both orders, to expose a missing barrier.
    if (block.running != block.threads) abort();  // Some threads left while others wait at a barrier.
    block.outcome = block.votes, block.votes = 0;
    for (unsigned i = 0; i < block.threads; ++i) {
      threadIdx.x = forward ? i : block.threads - 1 - i;
      if (!_setjmp(block.scheduler)) _longjmp(block.fibres[threadIdx.x], 1);
    }
  }
  free(block.fibres), free(stacks);
  return nullptr;
}

// The blocks of a cooperative launch run at once, and those of any other one after another.
static void run_grid(void (*kernel)(void**), void** arguments, unsigned blocks, unsigned threads, bool cooperative) {
  Block* all = static_cast<Block*>(calloc(blocks, sizeof(Block)));
  pthread_t* workers = static_cast<pthread_t*>(calloc(blocks, sizeof(pthread_t)));
  for (unsigned i = 0; i < blocks; ++i) {
    all[i] = {i, blocks, threads, kernel, arguments};
    cooperative ? (void)pthread_create(workers + i, nullptr, run_block, all + i) : (void)run_block(all + i);
  }
  for (unsigned i = 0; cooperative && i < blocks; ++i) pthread_join(workers[i], nullptr);
  free(workers), free(all);
}

// Calls a kernel on packed arguments, whose sizes must be those of its parameters.
template <class... Parameters> bool fits(void (*)(Parameters...), const long long* sizes) {
  return ((sizeof(Parameters) == *sizes++) && ...);
}
template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}
