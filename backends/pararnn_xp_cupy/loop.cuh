// One thread's walk through time.

// A lagged input has its edge at the first or the last of all steps, so never inside a group.
INLINE void load_group(const Cell& cell, Index t, Inputs* group) {
  EACH(u, AHEAD) group[u] = cell.load(t + u, u == 0 || u == AHEAD - 1);
}

// Calls `step(t, inputs)` for each t from `first` to `stop`, loading AHEAD steps ahead of those being
// computed. After each such group it calls `check(t, steps)`, and gives up if that is false.
template <class Step, class Check>
INLINE void walk(const Cell& cell, Index first, Index stop, Step step, Check check) {
  Inputs now[AHEAD], next[AHEAD];
  Index t = first - AHEAD;
  // The first turn only loads. Without a test between them, the assembler would put the steps before the loads
  // to save registers, and every group would wait for memory.
  for (; stop - t >= AHEAD; t += AHEAD) {
    if (stop - t >= 2 * AHEAD) load_group(cell, t + AHEAD, next);
    if (t >= first) {
      EACH(u, AHEAD) step(t + u, now[u]);
      if (!check(t + AHEAD, AHEAD)) return;
    }
    EACH(u, AHEAD) now[u] = next[u];
  }
  if constexpr (AHEAD == 1) return;  // Nothing is left, and a large step is slow to compile twice.
  const int spare = stop - t;
#pragma unroll 1
  for (; t < stop; ++t) step(t, cell.load(t));
  if (spare > 0) check(t, spare);
}

constexpr int STRETCH = 256;  // Steps whose terms are summed apart, so that rounding errors do not pile up.

INLINE void run_loop(const Cell& cell, Index steps) {
  State state = cell.first();
  Terms group = {};
  const auto step = [&](Index t, const Inputs& inputs) { cell.step(state, inputs, t, group); };
  if constexpr (MANY_TOTALS) {  // They would not fit on a small stack in float64, so they add up in the results.
    for (Index first = 0; first == 0 || first < steps; first += STRETCH) {
      walk(cell, first, first + STRETCH < steps ? first + STRETCH : steps, step, [](Index, int) { return true; });
      cell.store_terms(group, first > 0);
    }
  } else {
    Totals totals = {};
    walk(cell, 0, steps, step, [&](Index, int) { return totals.absorb(group), true; });
    cell.store_totals(totals);
  }
  cell.store_state(state);
}
