// Shooting for a cell that is affine in its state, in a single pass over memory. A block moves through time one
// stretch after another, and a thread's chunk of the stretch is so short that its inputs stay in registers, however
// often it is run. The first run, from zero, gives the chunk's map. The second, from the start that the maps
// predict, nearly always stands.

INLINE Run run_held(const Cell& cell, const State& start, Index first, const Inputs* held, bool stores) {
  Run run(start);
  EACH(u, AHEAD) run.step(cell, first + u, held[u], stores);
  run.end_group(AHEAD);
  return run;
}

// The link of all time before this thread's chunk. The rows are few, so one barrier and a loop beat a tree.
INLINE Link link_before(const Links<WARP>& past, Links<THREADS>& stretch, const Link& own, int width) {
  stretch.put(threadIdx.x, own);
  __syncthreads();
  Link before = past[threadIdx.x % width];
#pragma unroll 1
  for (int at = threadIdx.x % width; at < threadIdx.x; at += width) {
    compose(before.values, stretch[at].values, before.values);
  }
  return before;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    single_pass(const Words words, const Layout layout, float* status, Summary* summary, const Schedule schedule) {
  __shared__ Links<THREADS> maps, runs;
  __shared__ Links<WARP> past;  // For each lane, the link of the stretches that stand.

  const int width = schedule.width, column = threadIdx.x % width, row = threadIdx.x / width, rows = THREADS / width;
  const Index lane = Index(blockIdx.x) * width + column, head = layout.steps % AHEAD, length = rows * AHEAD;
  const bool has_lane = lane < layout.lanes, leads = has_lane && row == 0;
  const Cell cell(words, layout, Place(layout, has_lane ? lane : 0, 0));

  // The steps that make no whole chunk are the first to be run.
  Run run(cell.first());
  Totals totals = {};
#pragma unroll 1
  for (Index t = 0; leads && t < head; ++t) cell.step(run.state, cell.load(t), t, run.terms);
  totals.absorb(run.terms);
  if (row == 0) past.put(column, Run(run.state).link);

  const Real slack = SLACK;
  const int most_passes = schedule.max_iters < rows + 2 ? schedule.max_iters : rows + 2;  // Each should settle a row.
  Inputs held[AHEAD], next[AHEAD];
  Real worst = 0;
  int iterations = 0;
  bool converged = true;
  for (Index stretch = head - length; converged && stretch < layout.steps; stretch += length) {  // As `walk` does.
    const Index first = stretch + row * AHEAD;
    if (has_lane && first + length < layout.steps) load_group(cell, first + length, next);
    if (stretch >= head) {
      const bool live = has_lane && first < layout.steps;
      State start = {};
      Real rejected, distance, residual, chaotic;
      if (live) run = run_held(cell, start, first, held, false);
      Link before = link_before(past, maps, run.link, width);
      judge(before.values, run.link.values, &slack, start.slots(), &rejected, &distance, &residual, &chaotic);

      bool reruns = live;
      int passes = 1;
      do {
        if (reruns) run = run_held(cell, start, first, held, true);
        before = link_before(past, runs, run.link, width);
        judge(before.values, run.link.values, &slack, start.slots(), &rejected, &distance, &residual, &chaotic);
        reruns = live && rejected != 0, ++passes;
        converged = !__syncthreads_or(reruns || (live && chaotic != 0));
      } while (!converged && __syncthreads_or(reruns) && passes < most_passes);

      iterations = passes > iterations ? passes : iterations;
      if (live) totals.absorb(run.terms), worst = residual > worst ? residual : worst;
      if (live && (row == rows - 1 || first + AHEAD == layout.steps)) {
        compose(before.values, run.link.values, before.values);
        past.put(column, before);
      }
    }
    EACH(u, AHEAD) held[u] = next[u];
  }

  __syncthreads();
  sum_rows(totals, width, runs);
  if (leads && converged) cell.store_state(end_of(past[column])), cell.store_totals(totals);
  if (leads && !converged) run_loop(cell, layout.steps);
  report(summary, iterations, worst, converged, status);
}
