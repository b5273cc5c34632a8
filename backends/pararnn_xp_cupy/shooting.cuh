// Shooting in one launch. A thread runs one chunk of one lane.
//
// After the Summary, the scratch memory has a Team for each team, all zero. The blocks' totals follow, and their
// links come last, since those may end between two doubles.

// These only grow, so that nothing has to be cleared between passes.
struct Team {
  unsigned long long arrived, distance, chaos, hopeless;
};

// What a chunk keeps from run to run: its link, its state at each mark, and its totals between marks.
struct Record {
  Link link;
  Real marked[MARKS][SLOTS];
  Totals totals[MARKS + 1];
  int segments;
};

INLINE void run_chunk(const Cell& cell, Index first, Index stop, const State& start, bool rerun, Record& record) {
  Run run(start);
  Totals totals = {};
  Index mark = next_mark(0);
  int segment = 0;
  bool merged = false;
  const Real slack = SLACK;

  auto check = [&](Index t, int steps) {
    run.end_group(steps);
    totals.absorb(run.terms);
    if (t - first != mark || t == stop || segment == MARKS) return true;
    Real meets = 0;
    if (rerun) merges(run.link.values, record.marked[segment], &slack, &meets);
    EACH(i, SLOTS) record.marked[segment][i] = run.state.slots()[i];
    record.totals[segment++] = totals;
    totals = {}, mark = next_mark(mark), merged = meets != 0;
    return !merged;
  };
  walk(cell, first, stop, [&](Index t, const Inputs& inputs) { run.step(cell, t, inputs); }, check);

  if (merged) {
    splice(run.link.values, record.link.values, record.link.values);
  } else {
    record.link = run.link, record.totals[segment] = totals, record.segments = segment + 1;
  }
}

// Composes each thread's link with those of the block's earlier chunks, in its lane, into `shared`.
INLINE void scan_block(Link link, int width, Links<THREADS>& shared) {
  __syncthreads();
  shared.put(threadIdx.x, link);
  for (int reach = width; reach < THREADS; reach *= 2) {
    __syncthreads();
    const bool reaches = int(threadIdx.x) >= reach;
    if (reaches) compose(shared[threadIdx.x - reach].values, link.values, link.values);
    __syncthreads();
    if (reaches) shared.put(threadIdx.x, link);
  }
  __syncthreads();
}

// Whether so much of a change outlasts the chunk that no rerun would merge, and Newton's method would need several
// whole passes. With no patience, the loop is then faster. A state that is merely held, as in padding, needs none.
INLINE bool remembers(Link link) {
  bool found = false;
  EACH(i, SLOTS) {
    Real gain = 0;
    EACH(j, SLOTS) gain += fabs(link.jacobian()[i * SLOTS + j]);
    found |= gain > Real(0.05) && gain != 1;
  }
  return found;
}

// Another block wrote it, so it must not come from this multiprocessor's cache.
INLINE Link fetch(const volatile Link* from) {
  Link link;
  EACH(i, LINK) link.values[i] = from->values[i];
  return link;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    shooting(const Words words, const Layout layout, float* status, Summary* summary, const Schedule schedule) {
  __shared__ Links<THREADS> shared;
  __shared__ unsigned long long tally;

  const int width = schedule.width, column = threadIdx.x % width, row = threadIdx.x / width, rows = THREADS / width;
  const Index blocks = schedule.blocks, block = blockIdx.x % blocks, teams = gridDim.x / blocks;
  const Index lane = blockIdx.x / blocks * width + column, chunk = block * rows + row;
  const Index first = chunk * schedule.chunk;
  const Index stop = first + schedule.chunk < layout.steps ? first + schedule.chunk : layout.steps;
  const bool live = lane < layout.lanes && first < stop;

  Team* team = reinterpret_cast<Team*>(summary + 1) + blockIdx.x / blocks;
  double* all_totals = reinterpret_cast<double*>(reinterpret_cast<Team*>(summary + 1) + teams);
  const Index own_lane = (blockIdx.x - block) * width + column;  // As the team's first block posts it.
  Link* published = reinterpret_cast<Link*>(all_totals + Index(gridDim.x) * width * TOTALS) + own_lane;

  const Cell cell(words, layout, Place(layout, lane < layout.lanes ? lane : 0, 0));
  State origin = cell.first(), start = origin;
  if (live && chunk > 0) cell.guess(start, first - 1);
  Record record;
  blank(start.slots(), record.link.values);

  Team seen = {};
  unsigned long long lowest = ~0ULL;
  Real rejected = live, residual = 0;
  bool converged = false;
  int passes = 0;
  for (int strikes = 0; strikes < schedule.patience && passes < schedule.max_iters;) {
    if (rejected != 0) run_chunk(cell, first, stop, start, passes > 0, record);

    // The link of all time before this chunk: the origin, the team's earlier blocks, this block's earlier chunks.
    Link before, within;
    blank(origin.slots(), before.values);
    scan_block(record.link, width, shared);
    if (row > 0) within = shared[threadIdx.x - width];
    if (row == rows - 1 && blocks > 1) published[block * width] = shared[threadIdx.x];
    if (threadIdx.x == 0) tally = 0;
    wait_for_team(team->arrived, blocks, seen.arrived);
    if (block > 0) {
      const Index share = (block + rows - 1) / rows;
      Link part = before;
      for (Index at = row * share; at < (row + 1) * share && at < block; ++at) {
        const Link earlier = fetch(published + at * width);
        if (at == row * share) part = earlier;
        else compose(part.values, earlier.values, part.values);
      }
      scan_block(part, width, shared);
      before = shared[(block - 1) / share * width + column];
    }
    if (row > 0) compose(before.values, within.values, before.values);

    const Real slack = passes++ ? SLACK : 0;  // A guess must be exact to stand.
    Real distance = 0, chaotic = 0;
    if (live) {
      judge(before.values, record.link.values, &slack, start.slots(), &rejected, &distance, &residual, &chaotic);
    }

    if (rejected != 0) atomicAdd(&tally, 1 + as_count(distance));
    // A wild guess can look chaotic, or seem to remember. Only the first chunk is known to be right.
    const bool slow = !STARTS_WELL && schedule.patience == 1 && remembers(record.link);
    const bool chaos = __syncthreads_or(chaotic != 0);
    const bool hopeless = __syncthreads_or(live && chunk == 0 && (chaotic != 0 || slow));
    if (threadIdx.x == 0) {
      atomicAdd(&team->distance, tally);
      if (chaos) atomicAdd(&team->chaos, 1ULL);
      if (hopeless) atomicAdd(&team->hopeless, 1ULL);
    }
    wait_for_team(team->arrived, blocks, seen.arrived);
    const unsigned long long distances = growth(team->distance, seen.distance);
    const unsigned long long chaotic_blocks = growth(team->chaos, seen.chaos);
    converged = distances == 0 && chaotic_blocks == 0;
    if (distances == 0 || growth(team->hopeless, seen.hopeless)) break;
    strikes += float(distances) > PROGRESS * float(lowest);
    lowest = distances < lowest ? distances : lowest;
  }

  if (converged && live && stop == layout.steps) cell.store_state(end_of(record.link));
  if (converged && TOTALS > 0) {  // Summed in a fixed order, over the block and then over the team.
    Totals mine = {};
    for (int segment = 0; live && segment < record.segments; ++segment) mine.add(record.totals[segment]);
    sum_rows(mine, width, shared);
    volatile double* posted = all_totals + own_lane * TOTALS;
    if (row == 0 && block > 0) EACH(i, TOTALS) posted[block * width * TOTALS + i] = mine.values[i];
    wait_for_team(team->arrived, blocks, seen.arrived);
    if (live && chunk == 0) {
      for (Index other = 1; other < blocks; ++other) {
        EACH(i, TOTALS) mine.values[i] += posted[other * width * TOTALS + i];
      }
      cell.store_totals(mine);
    }
  }
  if (!converged && live && chunk == 0) run_loop(cell, layout.steps);
  report(summary, passes, residual, converged, status);
}
