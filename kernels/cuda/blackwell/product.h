// The block-scaled multiply itself: the only part of a back end that needs a Blackwell GPU.
#pragma once

#include <string>

#include "cuda/blackwell/matrix.h"
#include "numeric/microscaling.h"
#include "numeric/nvfp4.h"

namespace sprat::cuda::blackwell {

// y = activation(x W^T + bias), with a column of y for every row of W, padding too.
struct Product {
  BlockMatrix x_shape, weight_shape;
  const uint8_t *x, *weight;
  const float* bias;  // Or null.
  int activation;
  void* y;
  int y_element;
  bool is_batch_invariant;
};

// Calls `visit` with the matrix's element and the inputs of its blocks as template arguments.
template <class Visit>
void with_operand_type(const BlockMatrix& matrix, Visit visit) {
  if (matrix.block_inputs == kNvfp4Block)
    return visit.template operator()<SPRAT_E2M1, kNvfp4Block>();
  if (matrix.element == SPRAT_E2M1) return visit.template operator()<SPRAT_E2M1, kMxBlock>();
  visit.template operator()<SPRAT_E4M3, kMxBlock>();
}

// The same, and then y's element.
template <class Visit>
void with_types(const Product& product, Visit visit) {
  with_operand_type(product.x_shape, [&]<int Element, int Block> {
    if (product.y_element == SPRAT_BF16)
      return visit.template operator()<Element, Block, SPRAT_BF16>();
    visit.template operator()<Element, Block, SPRAT_FP16>();
  });
}

// Throws if the multiply cannot run on this device; else names its code.
std::string probe_product(int device);

void multiply(const Product& product, const SpratContext& context);

}  // namespace sprat::cuda::blackwell
