// The loop: a block runs one sequence of one chunk.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    sweep(const Words words, const Layout layout, float* status) {
  __shared__ Scratch scratch;
  if (blockIdx.x == 0 && threadIdx.x == 0 && status) EACH(i, 4) status[i] = i == 2;
  Cell cell(words, layout, Place(layout, blockIdx.x % layout.lanes, blockIdx.x / layout.lanes));
  run_loop(cell, layout.steps, &scratch);
}
