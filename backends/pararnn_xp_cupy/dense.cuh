// What a dense cell's kernel builds on. A block runs one chunk of one sequence, with its vectors in shared memory.

// Signed and bounded, so that the compiler can fold offsets into loads, and drop most tests of an index.
INLINE int thread() {
  const int index = threadIdx.x;
  __builtin_assume(0 <= index && index < THREADS);
  return index;
}

#define FOR_UNITS(i, count) _Pragma("unroll 1") for (int i = thread(); i < (count); i += THREADS)

// A step is over sooner than a load from device memory, so inputs are called into the cache this many steps early.
constexpr int PREFETCHED = 8;

template <class T> INLINE Real widened(T value) {
  if constexpr (sizeof(T) == 2) return float(value);
  else return value;
}

__device__ const float ONE = 1;  // A sum is a product with this, at strides of zero.

// A matrix of T, spread over the block. PARTS neighbouring threads share a few columns, and take the rows in turns
// of four, which one instruction loads. If it is HELD it stays in registers. Otherwise it is read at every step.
template <class T, int ROWS, int COLUMNS, int PARTS, bool HELD> struct Weights {
  static constexpr int TEAMS = THREADS / PARTS, OWN = (COLUMNS + TEAMS - 1) / TEAMS, TURN = 4 * PARTS;
  static constexpr int TURNS = (ROWS + TURN - 1) / TURN;
  const int top = thread() % PARTS * 4, left = thread() / PARTS;  // This thread's first row and column.
  const Index down, across;
  const char* const corner;
  Real held[HELD ? TURNS : 1][4][OWN];

  INLINE Weights(const void* matrix, Index down, Index across)
      : down(down), across(across), corner(static_cast<const char*>(matrix) + top * down + left * across) {
    if constexpr (HELD) EACH(turn, TURNS) EACH(k, 4) EACH(own, OWN) held[turn][k][own] = read(turn * TURN + k, own);
  }

  INLINE bool has_row(int row) const { return ROWS % TURN == 0 || top + row < ROWS; }
  INLINE bool has_column(int own) const { return COLUMNS % TEAMS == 0 || left + own * TEAMS < COLUMNS; }

  INLINE Real read(int row, int own) const {
    if (!has_row(row) || !has_column(own)) return 0;
    return widened(*reinterpret_cast<const T*>(corner + row * down + own * TEAMS * across));
  }

  INLINE void multiply(const Real* x, Real* y) const {
    Real sums[OWN][2] = {};  // Two chains, so that each addition need not wait for the last.
#pragma unroll(HELD ? TURNS : 2)
    for (int turn = 0; turn < TURNS; ++turn) EACH(k, 4) {
      const int row = turn * TURN + k;
      const Real value = has_row(row) ? (x + top)[row] : Real(0);
      EACH(own, OWN) sums[own][k % 2] = fma(value, HELD ? held[turn][k][own] : read(row, own), sums[own][k % 2]);
    }
    EACH(own, OWN) sums[own][0] += sums[own][1];
#pragma unroll
    for (int reach = 1; reach < PARTS; reach *= 2) {
      EACH(own, OWN) sums[own][0] += __shfl_xor_sync(~0u, sums[own][0], reach);
    }
    if (top == 0) EACH(own, OWN) if (has_column(own)) y[left + own * TEAMS] = sums[own][0];
  }
};

// An input, loaded into registers one step before it is put where all threads can read it.
template <class T, int WIDTH> struct Ahead {
  T values[(WIDTH + THREADS - 1) / THREADS];

  template <class Visit> INLINE void each(Visit visit) {
    EACH(round, (WIDTH + THREADS - 1) / THREADS) {
      if (thread() + round * THREADS < WIDTH) visit(thread() + round * THREADS, values[round]);
    }
  }
};
