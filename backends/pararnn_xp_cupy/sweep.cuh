// The loop: a thread runs one lane of one chunk.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_EACH)
    sweep(const Words words, const Layout layout, float* status) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread == 0 && status) EACH(i, 4) status[i] = i == 2;
  if (thread >= layout.lanes * layout.chunks) return;
  run_loop(Cell(words, layout, Place(layout, thread % layout.lanes, thread / layout.lanes)), layout.steps);
}
