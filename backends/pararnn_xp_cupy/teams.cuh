// What every kernel that iterates builds on. A team of blocks covers all of time for its lanes, and decides on the
// device when to stop, apart from the other teams.

struct Schedule {
  Index chunk, width, blocks, max_iters, patience;
};

// A rerun looks for a merge at MARKS steps of its chunk, ever further apart.
INLINE Index next_mark(Index mark) { return mark + (mark < 64 ? 16 : mark / 32 * 16); }

// Distances are summed as integers, so that the order of the additions cannot change the outcome.
INLINE unsigned long long as_count(Real distance) { return distance * Real(1LL << 32); }

// How much one of a team's counters has grown since it was last seen.
INLINE unsigned long long growth(const volatile unsigned long long& counter, unsigned long long& seen) {
  const unsigned long long before = seen;
  return (seen = counter) - before;
}

// A barrier for a team. The launch is cooperative, so all its blocks are running.
INLINE void wait_for_team(unsigned long long& arrived, Index blocks, unsigned long long& expected) {
  __syncthreads();
  expected += blocks;
  if (threadIdx.x == 0 && blocks > 1) {
    __threadfence();  // It covers what the whole block wrote before the barrier.
    atomicAdd(&arrived, 1ULL);
    while (static_cast<const volatile unsigned long long&>(arrived) < expected) idle();
    __threadfence();
  }
  __syncthreads();
}

// The scratch memory begins with this, all zero.
struct Summary {
  unsigned finished, iterations, residual, fell_back;
};

// The last block to finish writes the status for all. Floats that are not negative are ordered as their bits are.
INLINE void report(Summary* summary, int passes, float residual, bool converged, float* status) {
  __shared__ unsigned worst;
  if (threadIdx.x == 0) worst = 0;
  __syncthreads();
  if (converged && residual > 0) atomicMax(&worst, __float_as_uint(residual));
  __syncthreads();
  if (threadIdx.x > 0) return;
  atomicMax(&summary->iterations, unsigned(passes));
  atomicMax(&summary->residual, worst);
  atomicMax(&summary->fell_back, unsigned(!converged));
  __threadfence();
  if (atomicAdd(&summary->finished, 1u) + 1 < gridDim.x) return;
  __threadfence();
  const volatile Summary* all = summary;
  status[0] = all->iterations, status[1] = from_bits(all->residual), status[2] = 1, status[3] = all->fell_back;
}
