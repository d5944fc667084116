// The product with a matrix's transpose. A patch of the matrix at a time is unpacked into floats, so no
// second copy of it exists. Patches have a fixed size and are added in order, which fixes every bit.

constexpr Index kPatchRows = 2 * kPanelRows;

inline void multiply_transposed(const Matrix& matrix, Index group, Grid in, Index rows, Grid out,
                                Write write) {
  const auto unpack = kFormatRoutines[index_of(matrix.format())].unpack;
  alignas(64) float floats[kPatchRows * kGroupColumns];
  const Grid patch{floats, kGroupColumns};
  for (Index first = 0; first < matrix.rows(); first += kPatchRows, write = Write::kAdd) {
    const Index count = std::min(kPatchRows, matrix.rows() - first);
    for (Index row = 0; row < count; row += kLanes) unpack(matrix, first + row, group, patch.from_row(row));
    multiply_floats(in.from_column(first), rows, patch, count, kGroupColumns, out, write);
  }
}
