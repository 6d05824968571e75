// For each line of m, n and k, in MX and in NVFP4, prints how many scales sprat and CUTLASS put in
// different places, and how many bytes each gives the scales of x and of the weight.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "cuda/blackwell/matrix.h"

using sprat::cuda::blackwell::BlockMatrix;

void compare(const BlockMatrix& ours, auto theirs) {
  long different = 0;
  for (int row = 0; row < ours.rows; ++row) {
    for (int input = 0; input < ours.inputs; input += ours.block_inputs - 1) {
      different += ours.scale_index(row, input / ours.block_inputs) != theirs(row, input, 0);
    }
  }
  std::printf("%ld %ld %ld\n", different, ours.row_scales_offset() - ours.scales_offset(),
              long(cute::cosize(theirs)));
}

template <int Block>
void compare_operands(int m, int n, int k) {
  using Tiling = cutlass::detail::Sm1xxBlockScaledConfig<Block>;
  constexpr SpratQuant kQuant{
      SPRAT_E2M1, 0, 0, {Block == 16 ? SPRAT_E4M3 : SPRAT_E8M0, 1, Block}, {}};
  const BlockMatrix x(m, k, kQuant), weight(SpratWeight{1, n, k, kQuant, kQuant});
  const auto sizes = cute::make_shape(x.rows, weight.rows, x.inputs, 1);
  compare(x, Tiling::tile_atom_to_shape_SFA(sizes));
  compare(weight, Tiling::tile_atom_to_shape_SFB(sizes));
}

int main() {
  for (int m, n, k; std::scanf("%d %d %d", &m, &n, &k) == 3;) {
    compare_operands<32>(m, n, k);
    compare_operands<16>(m, n, k);
  }
}
