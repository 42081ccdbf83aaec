// What both families share. One block of 128 threads runs it.
enum Part { CONVERSIONS, LANES, INTEGERS, TRANSPOSE, HAND_OVER, KEY_PRODUCT, VALUE_PRODUCT };

struct Tally {
  u32* counts;
  FN void expect(Part part, bool holds) { atomicAdd(counts + 2 * part + holds, 1); }
};

// Small integers, so that every product is exact.
FN float query(int row, int channel) { return (row * 7 + channel * 3) % 5 - 2; }
FN float key(int row, int channel) { return (row * 5 + channel * 11 + row / 8) % 7 - 3; }

FN Element element(float x) {
  Element to;
  narrow(to, x);
  return to;
}

FN float score_at(int row, int column) {
  float sum = 0;
  for (int channel = 0; channel < QK_DIM; channel++) sum += query(row, channel) * key(column, channel);
  return sum;
}

// The weights are `query`, and the values `key`.
FN float total_at(int row, int channel) {
  float sum = 0;
  for (int column = 0; column < KEYS; column++) sum += query(row, column) * key(column, channel);
  return sum;
}

FN void fill_weights(u32 (&weights)[KEYS / 4], int row) {
  Scores s;
  UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] = query(row + row_in_band(half_of(i)), column_of(i));
  pack(weights, s);
}

template <int N, class At> FN void expect_band(Tally tally, Part part, const float (&band)[N], int row, At at) {
  UNROLL for (int i = 0; i < N; i++) tally.expect(part, band[i] == at(row + row_in_band(half_of(i)), column_of(i)));
}

FN void check_common(Tally tally) {
  const float x = lane() - 7.5f;
  const u32 pair = pack(x, 2 * x);
  tally.expect(CONVERSIONS, widen(Element{u16(pair)}) == x && widen(Element{u16(pair >> 16)}) == 2 * x);
  tally.expect(CONVERSIONS, widen(element(4095.9f)) == 4096 && exp2_fast(HIDDEN) == 0 && exp2_fast(0) == 1);

  for (float y = x * 1e-9f + 3e-11f * warp(); fabsf(y) < 200; y *= 1.01f)
    tally.expect(CONVERSIONS, fabsf(hyperbolic_tangent(y) - tanhf(y)) <= 0x1p-17f * fabsf(tanhf(y)));

  tally.expect(LANES, max_of_lanes<4>(lane()) == (lane() | 3) && sum_of_lanes<32>(lane()) == 496);

  // The compiler can't know this zero, so the GPU does the arithmetic.
  const int zero = threadIdx.x / 128, least = zero + i32(0x80000000);
  tally.expect(INTEGERS, quotient(7, zero) == 0 && remainder_of(7, zero) == 7 && quotient(least, zero - 1) == least);
  tally.expect(INTEGERS, quotient(zero - 7, 2) == -3 && remainder_of(zero - 7, 2) == -1 && magnitude(least) == least);

  u32 places[4];
  UNROLL for (int j = 0; j < 4; j++) places[j] = row_in_band(half_of(2 * j)) * 100 + column_of(2 * j);
  transpose_quad(places);
  UNROLL for (int j = 0; j < 4; j++)
    tally.expect(TRANSPOSE, places[j] == transposed_row() * 100 + transposed_column() + 2 * j);
}
