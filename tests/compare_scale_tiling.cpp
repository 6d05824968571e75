// For each line of m, n and k, prints how many scales sprat and CUTLASS put in different places,
// and how many bytes each gives the scales of x and of the weight.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "cuda/sm100a/matrix.h"

using sprat::kMxBlock;
using sprat::cuda::sm100a::MxMatrix;

void compare(const MxMatrix& ours, auto theirs) {
  long different = 0;
  for (int row = 0; row < ours.rows; ++row) {
    for (int input = 0; input < ours.blocks * kMxBlock; input += kMxBlock - 1) {
      different += ours.scale_index(row, input / kMxBlock) != theirs(row, input, 0);
    }
  }
  std::printf("%ld %ld %ld\n", different, ours.bytes() - ours.scales_offset(),
              long(cute::cosize(theirs)));
}

int main() {
  using Tiling = cutlass::detail::Sm1xxBlockScaledConfig<kMxBlock>;
  constexpr SpratQuant kMxfp4{SPRAT_E2M1, 0, 0, {SPRAT_E8M0, 1, kMxBlock}, {}};
  for (int m, n, k; std::scanf("%d %d %d", &m, &n, &k) == 3;) {
    const MxMatrix x(m, k, SPRAT_E4M3), weight(SpratWeight{1, n, k, kMxfp4, kMxfp4});
    const auto sizes = cute::make_shape(x.rows, weight.rows, x.blocks * kMxBlock, 1);
    compare(x, Tiling::tile_atom_to_shape_SFA(sizes));
    compare(weight, Tiling::tile_atom_to_shape_SFB(sizes));
  }
}
