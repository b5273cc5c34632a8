// One block's walk through time.

// Runs the steps on each of `copies` scratch vectors, and stores the first one's outputs. After each step it calls
// `after(t)`, and gives up if that is false.
template <class After>
INLINE void walk(Cell& cell, Index first, Index stop, Scratch* scratch, int copies, After after) {
  cell.look_ahead(first, stop);
  __syncthreads();
  for (Index t = first; t < stop; ++t) {
    cell.share_inputs(t, stop);
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) cell.step(scratch[copy].values, t, copy == 0);
    if (!after(t + 1)) break;
  }
  __syncthreads();
}

INLINE void run_loop(Cell& cell, Index steps, Scratch* scratch) {
  cell.begin(scratch->values);
  walk(cell, 0, steps, scratch, 1, [](Index) { return true; });
  cell.end(scratch->values);
}
