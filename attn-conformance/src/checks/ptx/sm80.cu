__device__ uint4 source[KEYS * V_DIM / 8];

template <class T, class At> FN void fill(T& tile, int rows, At at) {
  for (int i = threadIdx.x; i < rows * QK_DIM; i += THREADS)
    ((Element*)(tile.bytes + i / QK_DIM * tile.PITCH))[i % QK_DIM] = element(at(i / QK_DIM, i % QK_DIM));
}

KERNEL check(Tally tally) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *(Shared*)memory;
  check_common(tally);

  for (int i = threadIdx.x; i < KEYS * V_DIM; i += THREADS) ((Element*)source)[i] = element(9);
  __syncthreads();
  shared.v.start_load((const Element*)source, V_DIM, 3, 5, 72);
  finish_copies();
  for (int row = 0; row < KEYS; row++) {
    const float loaded = widen(((Element*)(shared.v.bytes + row * shared.v.PITCH))[threadIdx.x]);
    tally.expect(HAND_OVER, loaded == (row >= 3 && row < 8 && threadIdx.x < 72 ? 9 : 0));
  }
  __syncthreads();

  fill(shared.q, ROWS, query), fill(shared.k, KEYS, key), fill(shared.v, KEYS, key);
  __syncthreads();
  const int row = warp() * 16 * BANDS;
  Scores s[BANDS] = {};
  multiply_keys(s, shared, row);
  UNROLL for (int b = 0; b < BANDS; b++) expect_band(tally, KEY_PRODUCT, s[b], row + 16 * b, score_at);

  u32 weights[BANDS][KEYS / 4];
  Totals o[BANDS] = {};
  UNROLL for (int b = 0; b < BANDS; b++) fill_weights(weights[b], row + 16 * b);
  multiply_values(o, weights, shared);
  UNROLL for (int b = 0; b < BANDS; b++) expect_band(tally, VALUE_PRODUCT, o[b], row + 16 * b, total_at);
}
