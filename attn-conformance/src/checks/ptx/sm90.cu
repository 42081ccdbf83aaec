// Writes a tile as TMA would: a row's 16-byte pieces change places by the row's number.
template <class T, class At> FN void fill(T& tiles, At at) {
  for (int i = threadIdx.x; i < tiles.HEIGHT * QK_DIM; i += 128) {
    const int row = i / QK_DIM, channel = i % QK_DIM;
    u8* panel = tiles.bytes[0] + channel / PANEL * tiles.PANEL_BYTES;
    *(Element*)(panel + row * 128 + (channel % PANEL * 2 ^ row % 8 * 16)) = element(at(row, channel));
  }
}

KERNEL check(Tally tally) {
  Shared& shared = *(Shared*)shared_memory();
  check_common(tally);
  if (threadIdx.x == 0) shared.step_ring.init(3);
  fill(shared.q[0], query), fill(shared.k, key), fill(shared.v, key);
  fence_async();
  __syncthreads();

  // One warp writes and three read, several times round the ring.
  for (u32 use = 0; use < 5 * LEAD; use++) {
    if (warp() == 0) {
      Barrier& full = shared.step_ring.acquire(use);
      if (lane() == 0) shared.steps[use % LEAD].flags = use, full.arrive();
      __syncwarp();
    } else {
      shared.step_ring.wait(use);
      tally.expect(HAND_OVER, shared.steps[use % LEAD].flags == use);
      __syncwarp();
      shared.step_ring.release(use);
    }
  }
  __syncthreads();

  const int row = warp() * 16;
  const Descriptor queries(shared.q->address(0), 16), keys(shared.k.address(0), 16);
  Scores s;
  open_products();
  UNROLL for (int i = 0; i < QK_DIM / 16; i++)
    multiply_keys(s, queries.after(shared.q->offset(i)), keys.after(shared.k.offset(i)), i > 0);
  commit_products(), finish_products<0>(), pin(s);
  expect_band(tally, KEY_PRODUCT, s, row, score_at);

  u32 weights[KEYS / 4];
  Totals o;
  const Descriptor values(shared.v.address(0), shared.v.PANEL_BYTES);
  fill_weights(weights, row);
  pin(weights), open_products();
  UNROLL for (int i = 0; i < KEYS / 16; i++) multiply_values(o, weights + 4 * i, values.after(i * 16 * 128), i > 0);
  commit_products(), finish_products<0>(), pin(o);
  expect_band(tally, VALUE_PRODUCT, o, row, total_at);
}
