// The block-scaled multiply itself: the only part of this back end that needs a Blackwell GPU.
#pragma once

#include <string>

#include "cuda/sm100a/matrix.h"

namespace sprat::cuda::sm100a {

// y = activation(x W^T + bias), with a column of y for every row of W, padding too.
struct Product {
  MxMatrix x_shape, weight_shape;
  const uint8_t *x, *weight;
  const float* bias;  // Or null.
  int activation;
  void* y;
  int y_element;
};

// Calls `visit` with the elements of the operands and of y as its template arguments.
template <class Visit>
void with_types(const Product& product, Visit visit) {
  const auto with_output = [&]<int Element> {
    if (product.y_element == SPRAT_BF16) return visit.template operator()<Element, SPRAT_BF16>();
    visit.template operator()<Element, SPRAT_FP16>();
  };
  if (product.x_shape.element == SPRAT_E2M1) return with_output.template operator()<SPRAT_E2M1>();
  with_output.template operator()<SPRAT_E4M3>();
}

// Throws if the multiply cannot run on this device; else names its code.
std::string probe_product(int device);

void multiply(const Product& product, const SpratContext& context);

}  // namespace sprat::cuda::sm100a
