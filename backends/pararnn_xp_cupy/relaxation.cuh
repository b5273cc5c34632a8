// Shooting without a Jacobian, for a dense cell, in one launch. A block runs one chunk, and a team one sequence.
// Each chunk restarts from its neighbour's end until none moves. The rule (`difference`, `twin_of`, `follow`,
// `compare`, `distance_of` and `has_merged`) is generated from the core's; this is the loop around it.
//
// After the Summary, the scratch memory has a Team for each team, all zero, and then a Record for each block.

// These only grow, so that nothing has to be cleared between passes.
struct Team {
  unsigned long long arrived, moved, shifts, gaps;
};

// A chunk's state at each mark and at its end, with its totals since the mark before.
struct Record {
  Real marks[MARKS + 1][SLOTS + TOTALS];
};

// What a block knows of each unit. Only the thread that `each_slot` gives a unit touches it.
struct Units {
  Real start[SLOTS], shift[SLOTS], last[SLOTS], noise[SLOTS], forgets[SLOTS], met[SLOTS];
};

// The largest gap and state of all a block's units. Floats that are not negative are ordered as their bits are.
struct Sizes {
  unsigned gap, state;

  INLINE static unsigned larger(unsigned bits, Real value) {
    const unsigned other = __float_as_uint(value) & 0x7fffffff;
    return other > bits ? other : bits;
  }
  INLINE void add(Real its_gap, Real its_state) { gap = larger(gap, its_gap), state = larger(state, its_state); }

  // Takes in the other threads' units, and returns the distance.
  INLINE Real gather() {
    __shared__ Sizes all;
    __syncthreads();
    if (threadIdx.x == 0) all = {};
    __syncthreads();
    atomicMax(&all.gap, gap), atomicMax(&all.state, state);
    __syncthreads();
    *this = all;
    Real largest[] = {from_bits(gap), from_bits(state)}, distance;
    return distance_of(largest, largest + 1, &distance), distance;
  }
};

struct Outcome {
  Real distance;  // Between the run's end and the one before it, or zero if the two runs merged.
  float residual;
};

// Runs the chunk from `units.start`. A rerun has a twin, and stops where it merges with the run before it.
INLINE Outcome run_chunk(Cell& cell, Index first, Index stop, bool rerun, Units& units, Scratch* scratch,
                         Record& record) {
  Real *own = scratch[0].values, *twin = scratch[1].values;
  each_slot([&](int slot, int at) {
    const Real index = slot;
    own[at] = units.last[slot] = units.start[slot], units.noise[slot] = 0;
    twin_of(own + at, &index, twin + at);
  });
  each_total([&](int, int at) { own[at] = 0; });

  Outcome outcome = {};
  Index next = next_mark(0);
  int marks = 0;
  walk(cell, first, stop, scratch, 1 + rerun, [&](Index t) {
    if (rerun) each_slot([&](int slot, int at) {
      Real *noise = units.noise + slot, *met = units.met + slot;
      follow(units.last + slot, own + at, twin + at, noise, met, twin + at, noise, met);
      units.last[slot] = own[at];
    });
    if (t < stop && (t - first != next || marks == MARKS)) return true;
    Real* mark = record.marks[t < stop ? marks++ : MARKS];
    next = next_mark(next);

    Sizes sizes = {};
    bool unequal = !rerun, apart = !rerun;
    if (rerun) each_slot([&](int slot, int at) {
      Real gap, lost, *forgets = units.forgets + slot;
      compare(own + at, mark + slot, units.noise + slot, units.met + slot, units.start + slot, units.shift + slot,
              forgets, &gap, forgets, &lost);
      sizes.add(gap, own[at]), unequal |= gap != 0, apart |= lost == 0;
    });
    const Real distance = sizes.gather();
    const Real all_equal = !__syncthreads_or(unequal), all_lost = !__syncthreads_or(apart);
    Real merged;
    has_merged(&all_equal, &all_lost, &distance, &merged);
    outcome = {merged ? 0 : distance, merged ? from_bits(sizes.gap) : 0};

    // An end that has merged stays as it was, so that the next chunk need not move. The last has no next.
    if (!merged || t < stop || stop == cell.layout.steps) each_slot([&](int slot, int at) { mark[slot] = own[at]; });
    each_total([&](int total, int at) { mark[SLOTS + total] = own[at], own[at] = 0; });
    __syncthreads();
    return !merged;
  });
  return outcome;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    relaxation(const Words words, const Layout layout, float* status, Summary* summary, const Schedule schedule) {
  __shared__ Scratch scratch[2];
  __shared__ Units units;

  const Index chunks = schedule.blocks, chunk = blockIdx.x % chunks, first = chunk * schedule.chunk;
  const Index stop = chunk + 1 < chunks ? first + schedule.chunk : layout.steps;
  Team* teams = reinterpret_cast<Team*>(summary + 1);
  Team* team = teams + blockIdx.x / chunks;
  Record* record = reinterpret_cast<Record*>(teams + gridDim.x / chunks) + blockIdx.x;
  const auto end_of = [&](Index ahead) -> const volatile Real* { return record[ahead].marks[MARKS]; };

  Cell cell(words, layout, Place(layout, blockIdx.x / chunks, 0));
  Real* own = scratch[0].values;
  cell.begin(own);
  if (chunk > 0) cell.guess(own, first - 1);
  each_slot([&](int slot, int at) { units.start[slot] = own[at], units.forgets[slot] = units.met[slot] = 0; });

  Team seen = {};
  unsigned long long lowest = ~0ULL;
  float residual = 0;
  bool converged = false, moved = true;
  int passes = 0;
  for (int strikes = 0; !converged && strikes < schedule.patience && passes < schedule.max_iters; ++passes) {
    Outcome outcome = {};
    if (moved) outcome = run_chunk(cell, first, stop, passes > 0, units, scratch, *record), residual = outcome.residual;
    wait_for_team(team->arrived, chunks, seen.arrived);

    Sizes sizes = {};
    moved = false;
    if (chunk > 0) each_slot([&](int slot, int) {
      const Real start = end_of(-1)[slot];
      difference(&start, units.start + slot, units.shift + slot);
      units.start[slot] = start, moved |= units.shift[slot] != 0;
      sizes.add(units.shift[slot], start);
    });
    const Real shift = sizes.gather();
    moved = __syncthreads_or(moved);
    if (threadIdx.x == 0 && moved) atomicAdd(&team->moved, 1ULL), atomicAdd(&team->shifts, as_count(shift));
    if (threadIdx.x == 0 && passes > 0) atomicAdd(&team->gaps, as_count(outcome.distance));
    wait_for_team(team->arrived, chunks, seen.arrived);

    const unsigned long long gaps = growth(team->gaps, seen.gaps), shifts = growth(team->shifts, seen.shifts);
    converged = growth(team->moved, seen.moved) == 0;
    strikes += float(gaps) > PROGRESS * float(lowest);
    if (passes > 0 && gaps < lowest) lowest = gaps;
    if (shifts < lowest) lowest = shifts;
  }

  if (converged && TOTALS > 0) {  // Summed in a fixed order, over the chunk and then over the team.
    each_total([&](int total, int) {
      double sum = record->marks[MARKS][SLOTS + total];
      Index next = next_mark(0);
      for (int mark = 0; mark < MARKS && first + next < stop; ++mark, next = next_mark(next)) {
        sum += record->marks[mark][SLOTS + total];
      }
      record->marks[MARKS][SLOTS + total] = sum;
    });
    wait_for_team(team->arrived, chunks, seen.arrived);
  }
  if (chunk == 0 && converged) {
    each_slot([&](int slot, int at) { own[at] = end_of(chunks - 1)[slot]; });
    each_total([&](int total, int at) {
      double sum = 0;
      for (Index other = 0; other < chunks; ++other) sum += end_of(other)[SLOTS + total];
      own[at] = sum;
    });
    cell.end(own);
  }
  if (chunk == 0 && !converged) run_loop(cell, layout.steps, scratch);
  report(summary, passes, residual, converged, status);
}
