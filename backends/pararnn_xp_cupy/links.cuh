// What the schedules that run chunks of time at once share. The acceptance rule (`blank`, `advance`, `compose`,
// `judge`, `merges` and `splice`) is generated from the core's; they are loops around it.
//
// A block holds `width` lanes of THREADS / width consecutive chunks: a column for each lane, a row for each chunk.

struct Link {
  Real values[LINK];
  INLINE Real* end() { return values + SLOTS; }
  INLINE Real* jacobian() { return values + 4 * SLOTS; }
};

// Links in shared memory, with each of their numbers side by side, so that a warp's accesses do not collide.
template <int COUNT> struct alignas(double) Links {
  Real values[LINK][COUNT];

  INLINE void put(int at, const Link& link) { EACH(i, LINK) values[i][at] = link.values[i]; }
  INLINE Link operator[](int at) const {
    Link link;
    EACH(i, LINK) link.values[i] = values[i][at];
    return link;
  }
};

// The cell on its way from a start, with the link of its steps so far.
struct Run {
  State state;
  Link link;
  Terms terms = {};
  Real product[SLOTS * SLOTS];  // Of the Jacobians of a group of steps. The link takes them a group at a time.

  INLINE explicit Run(State start) : state(start) {
    blank(start.slots(), link.values);
    begin_group();
  }

  INLINE void begin_group() { EACH(i, SLOTS * SLOTS) product[i] = i % (SLOTS + 1) == 0; }

  INLINE void step(const Cell& cell, Index t, const Inputs& inputs, bool stores = true) {
    Real jacobian[SLOTS * SLOTS], next[SLOTS * SLOTS];
    cell.step(state, inputs, t, terms, stores, jacobian);
    EACH(i, SLOTS) EACH(j, SLOTS) {
      Real sum = jacobian[i * SLOTS] * product[j];
      EACH(k, SLOTS - 1) sum = fma(jacobian[i * SLOTS + k + 1], product[(k + 1) * SLOTS + j], sum);
      next[i * SLOTS + j] = sum;
    }
    EACH(i, SLOTS * SLOTS) product[i] = next[i];
  }

  INLINE void end_group(Real steps) {
    advance(link.values, state.slots(), product, &steps, link.values);
    begin_group();
  }
};

INLINE State end_of(Link link) {
  State state;
  EACH(i, SLOTS) state.slots()[i] = link.end()[i];
  return state;
}

// Adds each column's totals into those of its first row, in a fixed order. It overwrites `spare`.
INLINE void sum_rows(Totals& totals, int width, Links<THREADS>& spare) {
  double* sums = reinterpret_cast<double*>(spare.values);
  EACH(i, TOTALS) {
    __syncthreads();
    sums[threadIdx.x] = totals.values[i];
    __syncthreads();
    if (threadIdx.x < width) for (int at = threadIdx.x + width; at < THREADS; at += width) totals.values[i] += sums[at];
  }
}
